"""BiFusion's CPU kernel, against the layer run step by step in float64."""

import copy

import pytest
import torch
from torch import nn

from ivyolo import ops
from ivyolo.ops import _bi_fusion_ops, _native, bi_fusion
from tests.ops.test_interface import Recorder
from tests.ops.test_layers import LAYOUTS, TOLERANCES, assert_agree

pytestmark = pytest.mark.skipif(not bi_fusion._CPU_HAS_KERNEL, reason="needs AVX2")


def make_layer(channels, weights=(0.7, 1.3)):
    layer = ops.BiFusion(channels)
    layer.weights.data = torch.tensor(weights)
    for block in (layer.top_down, layer.visible, layer.infrared):
        for tensor in (block.norm.weight, block.norm.running_var):
            tensor.data.uniform_(0.5, 2)
        for tensor in (block.norm.bias, block.norm.running_mean):
            tensor.data.normal_(std=0.3)
    return layer


def results(layer, maps):
    """The output; in training also every gradient and buffer."""
    if not layer.training:
        with torch.no_grad():
            return [layer(*maps)]
    maps = [x.detach().requires_grad_() for x in maps]
    out = layer(*maps)
    grad = (torch.arange(out.numel()).sin() * 8).round().view(out.shape).to(out) / 8
    return [out, *torch.autograd.grad(out, [*maps, *layer.parameters()], grad), *layer.buffers()]


def check(layer, maps, tolerance, fused=True):
    exact_layer = copy.deepcopy(layer).double()
    with Recorder() as recorder:
        ours = results(layer, maps)
    assert any("_bi_fusion" in name for name in recorder.names) == fused
    with ops.use_backend("reference"):
        exact = results(exact_layer, [x.double() for x in maps])
    assert_agree(ours, [tensor.double() for tensor in exact], tolerance)
    return ours


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        (2, 2, 3, 3),  # the fewest channels
        (3, 37, 7, 9),  # unequal halves, and partial vectors of channels and of pixels
        (1, 64, 8, 12),  # whole vectors and tiles
        (2, 80, 1, 5),  # blocks of three vectors and of two
    ],
)
def test_it_agrees_with_the_steps(shape, layout, training):
    maps = [LAYOUTS[layout](torch.randn(shape) + 1) for _ in range(2)]
    out = check(make_layer(shape[1]).train(training), maps, TOLERANCES[torch.float32])[0]
    assert out.is_contiguous() == ("channels-last" not in layout)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_under_autocast(dtype, layout, training):
    maps = [LAYOUTS[layout](torch.randn(2, 37, 9, 11).to(dtype)) for _ in range(2)]
    with torch.autocast("cpu", dtype):
        out = check(make_layer(37).train(training), maps, TOLERANCES[dtype])[0]
    assert out.dtype == dtype


@pytest.mark.parametrize("weights", [(-1.0, 2.0), (0.0, 0.0)])
def test_weights_pass_through_a_relu(weights):
    check(make_layer(8, weights), torch.randn(2, 2, 8, 5, 5), TOLERANCES[torch.float32])


def test_a_large_mean_does_not_cancel_the_variance():
    layer, maps = make_layer(8), torch.randn(2, 2, 8, 30, 30) + 300
    exact = copy.deepcopy(layer).double()(*maps.double())
    assert_agree([layer(*maps)], [exact], 1e-4)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_any_threads_and_instructions(layout):
    layer, threads = make_layer(20), torch.get_num_threads()
    maps = [LAYOUTS[layout](torch.randn(3, 20, 21, 23)) for _ in range(2)]
    first = results(copy.deepcopy(layer), maps)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.testing.assert_close(results(copy.deepcopy(layer), maps), first, rtol=0, atol=0)
        for level in (0, 1):
            _native.load("cpu").limit_isa(level)
            check(copy.deepcopy(layer), maps, TOLERANCES[torch.float32])
    finally:
        torch.set_num_threads(threads)
        _native.load.cache_clear()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.visible.norm.eval(),
        lambda layer: layer.top_down.conv.register_forward_hook(lambda _, x, y: y.square()),
        lambda layer: setattr(layer.infrared, "norm", nn.GroupNorm(2, 4)),
        lambda layer: setattr(layer, "top_down", ops.Conv(8, 8, 3)),
        lambda layer: setattr(layer.infrared.norm, "eps", 0.5),
    ],
)
def test_a_changed_part_is_honoured(change):
    layer = make_layer(8)
    change(layer)
    check(layer, torch.randn(2, 2, 8, 5, 5), 1e-4, fused=False)


def test_eval_mode_has_gradients():
    layer, (visible, infrared) = make_layer(8).eval(), torch.randn(2, 2, 8, 5, 5)
    (expected,) = torch.autograd.grad(layer(visible.requires_grad_(), infrared).sum(), visible)
    layer.requires_grad_(False)
    torch.testing.assert_close(
        torch.func.grad(lambda x: layer(x, infrared).sum())(visible), expected
    )
    direction = torch.randn_like(visible)
    _, slope = torch.func.jvp(lambda x: layer(x, infrared).sum(), (visible.detach(),), (direction,))
    torch.testing.assert_close(slope, (expected * direction).sum(), rtol=1e-4, atol=1e-4)


def test_opcheck():
    tensors = [torch.rand(shape) for shape in ((2, 4, 3, 3), (2, 4, 3, 3), (2,), (8, 4), (2, 8))]
    torch.library.opcheck(_bi_fusion_ops.infer, (torch.rand(2, 8), *tensors, 1e-4, 1e-3))
    leaves = [tensor.requires_grad_() for tensor in tensors]
    torch.library.opcheck(_bi_fusion_ops.train, (*leaves, 1e-4, 1e-3))
