import copy

import pytest
import torch

from ivyolo import ops
from ivyolo.training.ema import EMA
from tests.training.support import NARROW, assert_equal, step_and_batch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_step_that_is_not_finite_changes_nothing(tiny, dtype):
    step, batch, canvas = step_and_batch(tiny, dtype=dtype, **NARROW)
    for _ in range(10):  # float16 may need to lower its loss scale first
        if step([batch], canvas, 1e-3, 0.9).isfinite().all():
            break

    def learnt():
        tensors = step.changing_tensors().items()
        counters = "failures", "num_batches_tracked"
        return {name: tensor.clone() for name, tensor in tensors if not name.endswith(counters)}

    before, scale = learnt(), step.state().get("loss_scale")
    assert (
        step([batch._replace(colours=batch.colours * torch.nan)], canvas, 1e-3, 0.9).isnan().all()
    )
    assert_equal(learnt(), before)
    assert step.failures == 1
    assert step.state().get("loss_scale") == (scale / 2 if dtype == torch.float16 else None)
    assert step([batch], canvas, 1e-3, 0.9).isfinite().all()
    assert step.failures == 0

    resumed = step_and_batch(tiny, dtype=dtype, **NARROW)[0]
    resumed.load_state(copy.deepcopy(step.state()), step.ema.network())
    for each in (step, resumed):
        each([batch], canvas, 1e-3, 0.9)
    assert_equal(resumed.state(), step.state())


def test_two_passes_make_one_step_with_their_mean_gradient(tiny):
    states = []
    for passes in (1, 2):
        torch.manual_seed(0)
        step, batch, canvas = step_and_batch(tiny, **NARROW)
        step([batch] * passes, canvas, 1e-3, 0.9)
        states.append({k: v for k, v in step.state().items() if k.startswith("optimizer/")})
    torch.testing.assert_close(*states)


def test_casting_the_weights_together_changes_nothing(tiny):
    states = []
    for together in (False, True):
        torch.manual_seed(0)
        step, batch, canvas = step_and_batch(tiny, dtype=torch.bfloat16, **NARROW)
        step.objective.casts_together = together
        # The CPU's own BiFusion kernel reads float32 weights as they are.
        with ops.use_backend("reference"):
            step([batch], canvas, 1e-3, 0.9)
        states.append(step.state())
    assert_equal(*states)


def test_the_ema_is_torchs_with_a_growing_window():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3, affine=False))
    ours = EMA(model, window=0.5, device=torch.device("cpu"))
    theirs = torch.optim.swa_utils.AveragedModel(
        model,
        avg_fn=lambda mean, new, count: mean + (new - mean) / max(1, (count + 1) * 0.5),
        use_buffers=True,
    )
    for _ in range(6):
        model[0].weight.data.normal_(), model[1].running_mean.normal_()
        ours.update(taken=torch.ones(()))
        theirs.update_parameters(model)
    torch.testing.assert_close(ours.network().state_dict(), theirs.module.state_dict())
