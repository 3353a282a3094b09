import copy

import pytest
import torch
from torch import nn

from ivyolo import IVYOLO, ModelConfig
from ivyolo.ops.reference.orthogonalise import orthogonalise
from ivyolo.training.config import PRESETS, Recipe
from ivyolo.training.muon import MuonWeights
from ivyolo.training.optimizer import MuonAdamW, parameter_groups
from ivyolo.training.schedule import peak_rate, schedule
from tests.training.support import NARROW, assert_equal


def network():
    return IVYOLO(ModelConfig(["a"], **NARROW)).to(memory_format=torch.channels_last)


def give_gradients(parameters, seed=0):
    torch.manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) * 1e-3


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_steps_are_torchs(kind):
    model = network()
    twins = {
        name: p.detach().flatten(min(1, p.dim() - 1)).clone()
        for name, p in model.named_parameters()
    }
    ours = MuonAdamW(parameter_groups(model, Recipe(optimizer=kind, weight_decay=0.3)), lr=0.01)
    hidden = [n for n in twins if kind == "muon" and n.endswith("conv.weight") and "stem" not in n]
    groups = [
        {"params": [p], "weight_decay": 0.3 * (p.dim() > 1)}
        for n, p in twins.items()
        if n not in hidden
    ]
    theirs = [torch.optim.AdamW(groups, 0.01, (0.9, 0.99))]
    if hidden:
        matrices = [twins[n] for n in hidden]
        theirs.append(torch.optim.Muon(matrices, 0.01, 0.3, 0.9, adjust_lr_fn="match_rms_adamw"))
    for seed in range(2):
        give_gradients(model.parameters(), seed)
        for name, parameter in model.named_parameters():
            twins[name].grad = parameter.grad.reshape(twins[name].shape).clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for name, parameter in model.named_parameters():
        gap = (parameter.detach().reshape(twins[name].shape) - twins[name]).square().mean().sqrt()
        assert gap < (2e-4 if name in hidden else 1e-6), name  # torch's Muon works in bfloat16


def test_it_works_with_torchs_schedulers_and_state_dicts():
    models = [network(), network()]
    first, second = (MuonAdamW(parameter_groups(m, Recipe()), lr=0.01) for m in models)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
    for seed, (model, optimizer) in enumerate(zip(models, (first, second), strict=True)):
        give_gradients(model.parameters(), seed)
        optimizer.step()
    scheduler.step()
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert second.param_groups[0]["lr"] == 0.005
    for model, optimizer in zip(models, (first, second), strict=True):
        give_gradients(model.parameters(), seed=2)
        optimizer.step()
    assert_equal(models[0].state_dict(), models[1].state_dict())


def test_parameters_are_grouped_by_what_they_are():
    model = nn.ModuleDict(
        {
            "input": nn.Conv2d(3, 8, 3, bias=False),
            "depthwise": nn.Conv2d(8, 8, 3, groups=8, bias=False),
            "hidden": nn.Linear(8, 8, bias=False),
            "pretrained": nn.Conv2d(8, 8, 1, bias=False),
            "frozen": nn.Conv2d(8, 8, 1).requires_grad_(False),
            "output": nn.Conv2d(8, 2, 1),
        }
    )
    groups = parameter_groups(model, Recipe(), model["pretrained"].parameters())
    assert {
        name: (group["muon"], group["weight_decay"], group["rate_scale"])
        for group in groups
        for name, _ in group["params"]
    } == {
        "input.weight": (False, 0.1, 1),
        "depthwise.weight": (False, 0.1, 1),
        "hidden.weight": (True, 0.1, 1),
        "pretrained.weight": (True, 0.1, 0.15),
        "output.weight": (False, 0.1, 1),
        "output.bias": (False, 0, 1),
    }


def test_padding_matrices_into_shared_batches_changes_nothing():
    shapes = [(16, 8, 3, 3), (8, 30, 1, 1), (12, 5, 1, 1), (40, 6, 1, 1), (64, 16, 3, 3), (20, 7)]
    results = []
    for pad in (False, True):
        weights = [torch.ones(shape) for shape in shapes]
        give_gradients(weights)
        MuonWeights(weights, torch.float32, pad).step(0.1, 0.9, 0.1, skip=torch.tensor(False))
        results.append(weights)
    torch.testing.assert_close(*results)


def test_orthogonalising_evens_out_the_singular_values():
    for shape in ((2, 8, 40), (2, 40, 8)):
        values = torch.linalg.svdvals(orthogonalise(torch.randn(shape) * torch.rand(shape[2]) * 50))
        assert 0.6 < values.min() <= values.max() < 1.25


def test_the_schedule_warms_holds_and_falls():
    rates = [schedule(Recipe(hold=0.3), step, 10, 100)[0] for step in (0, 29, 299, 650, 999)]
    assert rates == pytest.approx([1 / 30, 1, 1, 0.505, 0.0114], abs=1e-3)


def test_fine_tuning_is_gentler_the_better_its_start():
    starts = [[{"epoch": 0, "mAP50": score}] for score in (0, 20, 40, 90, None)]
    rates = [peak_rate(PRESETS["fine-tune"], history) for history in starts]
    assert rates == pytest.approx([0.014, 0.00265, 0.0005, 0.0005, 0.0005], rel=0.01)
    assert peak_rate(PRESETS["fine-tune"].changed({"learning_rate": "0.01"}), starts[2]) == 0.01
