import copy

import pytest
import torch

from ivyolo import IVYOLO, ModelConfig
from ivyolo.training.config import Recipe
from ivyolo.training.optimizer import Optimizer, orthogonalise, schedule
from tests.training.support import learner_and_plan


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_steps_are_torchs(kind):
    model = IVYOLO(ModelConfig(["a"], cameras="infrared")).to(memory_format=torch.channels_last)
    twins = {
        name: p.detach().flatten(min(1, p.dim() - 1)).clone()
        for name, p in model.named_parameters()
    }
    ours = Optimizer(
        model, copy.deepcopy(model), Recipe(optimizer=kind, weight_decay=0.3), torch.float32
    )
    hidden = [n for n in twins if kind == "muon" and n.endswith("conv.weight") and "stem" not in n]
    groups = [
        {"params": [p], "weight_decay": 0.3 * (p.dim() > 1)}
        for n, p in twins.items()
        if n not in hidden
    ]
    theirs = [torch.optim.AdamW(groups, 0.01, (0.9, 0.99))]
    if hidden:
        theirs.append(
            torch.optim.Muon(
                [twins[n] for n in hidden], 0.01, 0.3, 0.9, adjust_lr_fn="match_rms_adamw"
            )
        )
    for _ in range(2):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.randn_like(parameter) * 1e-3
            twins[name].grad = parameter.grad.reshape(twins[name].shape).clone()
        ours.step(torch.zeros(()), 0.01, 0.9)
        for optimizer in theirs:
            optimizer.step()
    for name, parameter in model.named_parameters():
        gap = (parameter.detach().reshape(twins[name].shape) - twins[name]).square().mean().sqrt()
        assert gap < (2e-4 if name in hidden else 1e-6), name  # torch's Muon works in bfloat16


def test_orthogonalising_evens_out_the_singular_values():
    for shape in ((2, 8, 40), (2, 40, 8)):
        values = torch.linalg.svdvals(orthogonalise(torch.randn(shape) * torch.rand(shape[2]) * 50))
        assert 0.6 < values.min() <= values.max() < 1.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_step_that_is_not_finite_changes_nothing(scenes, dtype):
    train_step, plan, canvas = learner_and_plan(scenes, dtype=torch.float32)
    train_step.optimizer = Optimizer(train_step.model, train_step.average, Recipe(), dtype)
    assert train_step.step([plan], canvas, 1e-3, 0.9).isfinite().all()

    def state():
        own = train_step.optimizer.state()
        return copy.deepcopy(
            [
                train_step.model.state_dict(),
                train_step.average.state_dict(),
                own["momentum"],
                own["variance"],
                own["steps"],
            ]
        )

    before, scale = state(), train_step.optimizer.loss_scale.item()
    assert (
        train_step.step([plan._replace(colours=plan.colours * torch.nan)], canvas, 1e-3, 0.9)
        .isnan()
        .all()
    )
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert train_step.optimizer.failures == 1
    assert train_step.optimizer.loss_scale == (scale / 2 if dtype == torch.float16 else 1)
    assert train_step.step([plan], canvas, 1e-3, 0.9).isfinite().all()
    assert train_step.optimizer.failures == 0


def test_two_passes_make_one_step_with_their_mean_gradient(scenes):
    weights = []
    for passes in (1, 2):
        torch.manual_seed(0)
        train_step, plan, canvas = learner_and_plan(scenes)
        train_step.step([copy.copy(plan) for _ in range(passes)], canvas, 1e-3, 0.9)
        weights.append(train_step.optimizer.state()["momentum"])
    torch.testing.assert_close(*weights)


def test_the_schedule_warms_holds_and_falls():
    rates = [
        schedule(Recipe(learning_rate=1, hold=0.3), step, 10, 100)[0]
        for step in (0, 29, 299, 650, 999)
    ]
    assert rates == pytest.approx([1 / 30, 1, 1, 0.505, 0.0114], abs=1e-3)
