"""The inference convolution on each back end, against torch's own in float64."""

import pytest
import torch
from torch.nn import functional

from ivyolo import ops
from ivyolo.ops import _native
from ivyolo.ops.folded_conv import FoldedConv
from tests.ops.test_layers import LAYOUTS, TOLERANCES

# The maps' channels, the coarse map's, the result's, the kernel, the stride and the size.
CASES = {
    "a stem's odd channels and odd sides": ([3], 0, 16, 3, 2, (13, 9)),
    "one channel": ([1], 0, 7, 3, 2, (8, 8)),
    "a block and a half of channels": ([24], 0, 48, 3, 1, (12, 13)),
    "tiles that span many rows": ([16], 0, 33, 3, 1, (11, 1)),
    "three maps": ([16, 5, 16], 0, 64, 1, 1, (3, 7)),
    "a coarse map": ([8], 40, 20, 1, 1, (6, 10)),
    "a coarse map under a wide kernel": ([2, 3], 3, 1, 5, 2, (4, 6)),
}


def check(case, dtype, layout, device, with_residual):
    widths, coarse_width, channels, kernel, stride, (height, width) = CASES[case]

    def random(*shape):
        return LAYOUTS[layout](torch.randn(2, *shape).to(device, dtype))

    maps = [random(own, height, width) for own in widths]
    coarse = random(coarse_width, height // 2, width // 2) if coarse_width else None
    weight = (torch.randn(channels, coarse_width + sum(widths), kernel, kernel) / 4).to(dtype)
    bias = torch.randn(channels)

    large = [coarse.repeat_interleave(2, 2).repeat_interleave(2, 3)] if coarse_width else []
    x = torch.cat(large + maps, dim=1).cpu().double()
    exact = functional.silu(
        functional.conv2d(x, weight.double(), bias.double(), stride, kernel // 2)
    )
    residual = random(*exact.shape[1:]) if with_residual else None
    exact += residual.cpu() if with_residual else 0
    layer = FoldedConv(weight.to(device), bias.to(device), stride)
    result = layer(*maps, coarse=coarse, residual=residual)
    limit = TOLERANCES[dtype] * exact.abs().max().item()
    torch.testing.assert_close(result.cpu().double(), exact, rtol=0, atol=limit)
    return layer


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_it_equals_torchs_convolution(case, layout, layer_device):
    on_gpu = _native.on_gpu(torch.empty(0, device=layer_device))
    # The interpreter cannot multiply bfloat16.
    dtypes = [torch.float16] + [torch.bfloat16] * (layer_device.type == "cuda" or not on_gpu)
    for dtype in (*dtypes, torch.float32):
        layer = check(case, dtype, layout, layer_device, with_residual="slice" in layout)
    assert layer.fused != on_gpu


@pytest.mark.parametrize("isa", [0, 1])
def test_narrower_instruction_sets(isa):
    _native.load("cpu").limit_isa(isa)
    try:
        for case in CASES:
            check(case, torch.float32, "a channels-last slice", "cpu", with_residual=True)
    finally:
        _native.load.cache_clear()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("weights", [(0.3, 1.2), (-1.0, 0.5), (0.0, 0.0)])
def test_folded_layers_give_what_they_gave(weights, dtype, device):
    layers = torch.nn.ModuleList([ops.BiFusion(7), ops.Conv(7, 16, 2), ops.ShuffleSPP(7, 16)])
    for layer in layers.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.5, 1)
    layers[0].weights.data = torch.tensor(weights)
    folded = ops.fold(layers.to(device, dtype))
    assert layers.training
    for layer, original, count in zip(folded, layers.cpu().double().eval(), (2, 1, 1), strict=True):
        maps = torch.randn(count, 3, 7, 5, 6).to(dtype)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            result, exact = layer(*maps.to(device)), original(*maps.double())
        limit = TOLERANCES[dtype] * exact.abs().max().item()
        torch.testing.assert_close(result.cpu().double(), exact, rtol=0, atol=limit)


def test_maps_that_do_not_fit_are_refused():
    layer = FoldedConv(torch.randn(8, 8, 1, 1), torch.randn(8), 1)
    x = torch.randn(1, 4, 6, 6)
    for maps, options in (
        ((x, x[..., :5]), {}),
        ((x, x.double()), {}),
        ((x,), {}),
        ((x,), {"coarse": x}),
        ((x, x), {"residual": x}),
    ):
        with pytest.raises((ValueError, RuntimeError)):
            layer(*maps, **options)
