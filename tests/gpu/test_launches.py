"""Ceilings on the ops of a Detector call and of a training step, counted on fake tensors.

Fake tensors have shapes and devices but no data. So mixing devices raises here as it would on a
GPU, and so does any op that would make the host wait, such as ``item`` or ``nonzero``.
"""

import collections

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ivyolo import IVYOLO, ModelConfig, ops
from ivyolo.inference import torch_engine
from ivyolo.inference.engine import Limits
from ivyolo.ops import _backend, _native
from ivyolo.training.config import Recipe
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.step import TrainStep
from tests.training.support import step_and_batch

GPU = torch.device("cuda", 0)


class Counter(TorchDispatchMode):
    """Counts the ops that launch a kernel. A few launch more than one, as sorts do."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **(options or {}))
        name = op.name().partition(".")[0]
        writes = op._schema.is_mutable or any(map(torch.is_tensor, tree_leaves(result)))
        if writes and not (op.is_view or "empty" in name or name == "aten::_unsafe_view"):
            self.counts[name] += 1
        return result


def copy_of(tensor, memo):
    copied = tensor.detach().clone()
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(copied, tensor.requires_grad) if is_parameter else copied


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(_native, "problem", lambda family, index=None: None)
    monkeypatch.setattr(_backend, "_has_kernel", lambda *arguments: True)
    monkeypatch.setattr(_native, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(_native, "has_tensor_cores", lambda tensor: True)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *where, **how: module)  # see model_on
    monkeypatch.setattr(FakeTensor, "__deepcopy__", copy_of)  # torch's copies the mode as well
    with FakeTensorMode(), ops.use_backend("fused"):
        torch._C._ensureCUDADeviceGuardSet()  # lets fake CUDA tensors be indexed with no driver
        yield


def model_on(device):
    """A module of fake tensors cannot be moved, so it is built where it is needed."""
    with device:
        return IVYOLO(ModelConfig(["a", "b", "c"], rotated=True))


def test_a_detector_call(fake, monkeypatch):
    monkeypatch.setattr(torch_engine, "GraphRunner", lambda *arguments: None)
    engine = torch_engine.TorchEngine(model_on(GPU), 640, GPU, torch.float16)
    packed = torch.empty(1, 512, 640, 4, dtype=torch.uint8, device=GPU)
    engine._anchors(torch.Size((512, 640)))
    with torch.no_grad(), Counter() as counter:
        selection = engine.detect(packed, Limits(0.25, 0.5, 300))
    assert all(tensor.device == GPU for tensor in selection)
    convolutions = counter.counts.pop("ivyolo::_conv_silu")
    assert convolutions <= 103
    assert counter.counts.total() <= 22, counter.counts


@pytest.fixture(scope="module")
def batch_and_canvas(scenes):
    return step_and_batch(scenes, p2=False, cameras="infrared")[1:]


def fake_step(device, dtype, batch_and_canvas):
    """A function that takes a step, after the optimizer has made its state."""
    batch, canvas = batch_and_canvas
    batch = batch._make(torch.empty(x.shape, dtype=x.dtype, device=device) for x in batch)
    step = TrainStep(model_on(device), Recipe(), dtype, ProcessGroup(0, 1, device))

    def make_up_gradients(loss=None):
        for parameter in step.model.parameters():
            parameter.grad = torch.empty_like(parameter)

    step.set_schedule(1e-3, 0.9)
    make_up_gradients()
    step.optimizer.step()
    step.optimizer.zero_grad()
    return lambda: step.update([batch], canvas), make_up_gradients


def test_a_step_stays_on_its_device_and_never_waits(batch_and_canvas, fake, monkeypatch):
    def fused_adamw(*tensors, **settings):  # which has no fake rule
        leaves = filter(torch.is_tensor, tree_leaves((tensors, settings)))
        assert {tensor.device for tensor in leaves} == {GPU}

    monkeypatch.setattr(torch, "_fused_adamw_", fused_adamw)
    # With no driver, autocast turns itself off for CUDA.
    take_step, make_up_gradients = fake_step(GPU, torch.float32, batch_and_canvas)
    # Autograd needs a driver for CUDA tensors, even fake ones.
    monkeypatch.setattr(torch.Tensor, "backward", make_up_gradients)
    with torch.no_grad():
        assert take_step().device == GPU


def test_a_step(batch_and_canvas, fake, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so that it takes a GPU's branches
    take_step, _ = fake_step(torch.device("cpu"), torch.bfloat16, batch_and_canvas)
    with Counter() as counter:
        take_step()
    assert counter.counts.total() <= 1200, counter.counts
