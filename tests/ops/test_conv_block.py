"""The CPU's training convolution against torch's autograd in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from ivyolo import ops
from ivyolo.ops import _cpu_conv, _native
from ivyolo.ops.conv_block import try_conv_block
from tests.ops.test_layers import TOLERANCES

pytestmark = pytest.mark.skipif(
    not _cpu_conv.supports(torch.float32), reason="this CPU has no convolution kernel"
)
ACTIVATIONS = {"silu": functional.silu, "relu": functional.relu, "none": lambda z: z}

CASES = {
    "one group": dict(widths=[16], outputs=16, size=3),
    "the visible stem": dict(widths=[3], outputs=16, size=3, stride=2, shape=(2, 12, 18)),
    "the infrared stem": dict(widths=[1], outputs=32, size=3, stride=2),
    "ragged groups in several blocks": dict(widths=[53], outputs=67, size=3),
    "a stride on odd sides": dict(widths=[20], outputs=48, size=3, stride=2),
    "pixels that no tap reads": dict(widths=[8], outputs=5, size=1, stride=3),
    "a window wider than the map": dict(widths=[5], outputs=7, size=7, shape=(5, 2, 1)),
    "a lone image": dict(widths=[7], outputs=9, size=5, stride=2, shape=(1, 11, 6)),
    "slices and a residual": dict(widths=[16, 5, 33], outputs=32, size=1, residual=True),
    "upsampling": dict(widths=[16], coarse=19, outputs=24, size=1, shape=(3, 6, 10)),
    "upsampling under a window": dict(
        widths=[3, 4], coarse=16, outputs=8, size=3, stride=2, shape=(2, 10, 6)
    ),
    "several bands": dict(widths=[32], outputs=32, size=3, shape=(3, 13, 150)),
    "several bands with a stride": dict(widths=[24], outputs=8, size=5, stride=2, shape=(2, 21, 200)),
    "depthwise": dict(widths=[70], outputs=70, size=3, groups=70, activation="none"),
    "depthwise with a stride": dict(widths=[32], outputs=32, size=5, stride=2, groups=32),
    "relu": dict(widths=[16], outputs=21, size=1, activation="relu"),
    "a bias in place of the norm": dict(widths=[32], outputs=65, size=1, activation=None),
}


def random_map(batch, channels, height, width, dtype):
    """Some channels of a wider map whose images lie apart. All round them is NaN."""
    whole = torch.full((batch, height + 1, width, channels + 3), torch.nan, dtype=dtype)
    return whole[:, 1:, :, 2:-1].normal_().permute(0, 3, 1, 2)


class Case:
    def __init__(
        self,
        dtype,
        widths,
        outputs,
        size,
        stride=1,
        shape=(3, 7, 9),
        coarse=0,
        groups=1,
        residual=False,
        activation="silu",
    ):
        torch.manual_seed(0)
        batch, height, width = shape
        self.dtype, self.activation = dtype, activation
        inputs, bias = coarse + sum(widths), activation is None
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=bias)
        conv.weight.data = conv.weight.data.bfloat16().float()
        self.layers = nn.ModuleDict({"conv": conv})
        if activation:
            self.layers["norm"] = norm = nn.BatchNorm2d(outputs, momentum=0.3)
            norm.weight.data.uniform_(0.5, 2)
            norm.bias.data.normal_()
        self.maps = [random_map(batch, channels, height, width, dtype) for channels in widths]
        if len(widths) == 1 and size > 1:
            self.maps = [self.maps[0].clone(memory_format=torch.channels_last)]
        self.coarse = random_map(batch, coarse, height // 2, width // 2, dtype) if coarse else None
        out_shape = batch, outputs, (height - 1) // stride + 1, (width - 1) // stride + 1
        self.residual = random_map(*out_shape, dtype) if residual else None
        self.grad = random_map(*out_shape, dtype)

    def effects(self, function, dtype):
        """The result, the buffers and every gradient."""
        layers = copy.deepcopy(self.layers).to(torch.promote_types(dtype, torch.float32))
        coarse, residual, *maps = tensors = [
            None if x is None else x.detach().to(dtype).requires_grad_()
            for x in (self.coarse, self.residual, *self.maps)
        ]
        norm = getattr(layers, "norm", None)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            out = function(layers.conv, norm, self.activation or "none", maps, coarse, residual)
        leaves = [x for x in (*tensors, *layers.parameters()) if x is not None and x.requires_grad]
        return [out, *layers.buffers(), *torch.autograd.grad(out, leaves, self.grad.to(dtype))]

    def steps(self, conv, norm, activation, maps, coarse, residual):
        if coarse is not None:
            maps = [coarse.repeat_interleave(2, 2).repeat_interleave(2, 3), *maps]
        y = conv(torch.cat(maps, dim=1))
        # y is stored in the maps' dtype, and its rounding decides which side of a ReLU it is on.
        y = y + (y.to(self.dtype) - y).detach()
        out = y if norm is None else ACTIVATIONS[activation](norm(y))
        return out if residual is None else out + residual

    def check(self):
        results = self.effects(try_conv_block, self.dtype)
        for result, wanted in zip(results, self.effects(self.steps, torch.float64), strict=True):
            limit = TOLERANCES[self.dtype] * wanted.abs().max().item()
            torch.testing.assert_close(result.to(wanted.dtype), wanted, rtol=0, atol=limit)


@pytest.fixture(params=["bfloat16", "float32", "float32 with AVX2"])
def dtype(request):
    dtype = getattr(torch, request.param.split()[0])
    if not _cpu_conv.supports(dtype):
        pytest.skip(f"this CPU has no convolution kernel for {dtype}")
    if "AVX2" in request.param:
        _native.load("cpu").limit_isa(1)
    yield dtype
    _native.load.cache_clear()
    _native.load("cpu")


@pytest.mark.parametrize("name", CASES)
def test_it_equals_torchs_layers(name, dtype):
    Case(dtype, **CASES[name]).check()
