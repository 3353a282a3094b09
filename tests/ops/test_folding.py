"""The inference convolution on each back end, against torch's own in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from ivyolo import ops
from ivyolo._support.float32 import exact_float32
from ivyolo.ops import _native
from ivyolo.ops.folded_conv import FoldedConv, has_conv_kernel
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


def kernel_dtypes(device):
    dtypes = [dtype for dtype in TOLERANCES if has_conv_kernel(device, dtype)]
    if device.type == "cpu" and _native.on_gpu(torch.empty(0)):
        dtypes.remove(torch.bfloat16)  # which the interpreter cannot multiply
    if not dtypes:
        pytest.skip("no convolution kernel for this processor")
    return dtypes


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_it_equals_torchs_convolution(case, layout, layer_device):
    for dtype in kernel_dtypes(layer_device):
        check(case, dtype, layout, layer_device, with_residual="slice" in layout)


@pytest.mark.parametrize("case", CASES)
def test_so_does_the_reference(case):
    with ops.use_backend("reference"):
        check(case, torch.float64, "contiguous", "cpu", with_residual=True)


@pytest.mark.parametrize("layer_device", ["triton"], indirect=True)
@pytest.mark.parametrize("tile", [(128, 64), (64, 64), (64, 32), (32, 32), (16, 32), (16, 16)])
def test_each_tile(tile, layer_device, monkeypatch):
    from ivyolo.ops._triton import conv

    monkeypatch.setattr(conv, "tiles_to_try", lambda *job: [conv.Tile(*tile)])
    for case in ("three maps", "a coarse map under a wide kernel"):
        check(case, kernel_dtypes(layer_device)[0], "channels-last", layer_device, True)


@pytest.mark.parametrize("channels", [slice(0, 3), slice(3, 4), slice(1, 3)])
def test_a_stem_ignores_the_other_cameras_channels(channels, layer_device):
    dtype = kernel_dtypes(layer_device)[0]
    image = torch.full((2, 6, 5, 4), torch.nan, dtype=dtype, device=layer_device)
    x = image.permute(0, 3, 1, 2)[:, channels].normal_()
    layer = ops.fold(ops.Conv(x.shape[1], 16, 3, 2).to(layer_device), dtype)
    torch.testing.assert_close(layer(x), layer(x.contiguous()))


@pytest.mark.parametrize("isa", [0, 1])
def test_narrower_instruction_sets(isa):
    _native.load("cpu").limit_isa(isa)
    try:
        for case in CASES:
            check(case, torch.float32, "a channels-last slice", "cpu", with_residual=True)
    finally:
        _native.load.cache_clear()


def with_statistics(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (*layer.parameters(), *layer.buffers()):
                if tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1)
    return network


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("weights", [(0.3, 1.2), (-1.0, 0.5), (0.0, 0.0)])
def test_folded_layers_give_what_they_gave(weights, dtype, device):
    layers = nn.ModuleList([ops.BiFusion(7), ops.Conv(7, 16, 2), ops.ShuffleSPP(7, 16)])
    with_statistics(layers)
    layers[0].weights.data = torch.tensor(weights)
    folded = ops.fold(layers.to(device, dtype))
    assert layers.training
    for layer, original, count in zip(folded, layers.cpu().double().eval(), (2, 1, 1), strict=True):
        maps = torch.randn(count, 3, 7, 5, 6).to(dtype)
        with exact_float32():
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
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            layer(*maps, **options)


CHANGED_PARTS = {
    "dilated": {"conv": lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2)},
    "grouped": {"conv": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2)},
    "reflect-padded": {"conv": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")},
    "unevenly strided": {"conv": lambda: nn.Conv2d(4, 4, 3, (2, 1), padding=1)},
    "unpadded": {"conv": lambda: nn.Conv2d(4, 4, 3)},
    "oblong": {"conv": lambda: nn.Conv2d(4, 4, (3, 1), padding="same")},
    "biased": {"conv": lambda: nn.Conv2d(4, 4, 3, padding=1)},
    "transposed": {"conv": lambda: nn.ConvTranspose2d(4, 4, 3, padding=1)},
    "weight-normed": {"conv": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))},
    "group norm": {"norm": lambda: nn.GroupNorm(2, 4)},
    "no affine": {"norm": lambda: nn.BatchNorm2d(4, affine=False)},
    "no running statistics": {"norm": lambda: nn.BatchNorm2d(4, track_running_stats=False)},
}


@pytest.mark.parametrize("change", CHANGED_PARTS)
def test_a_conv_with_other_parts_gives_what_it_gave(change):
    layer = ops.Conv(4, 4)
    for name, build in CHANGED_PARTS[change].items():
        setattr(layer, name, build())
    x = torch.randn(2, 4, 7, 6)
    expected = with_statistics(layer).eval()(x)
    torch.testing.assert_close(ops.fold(layer)(x), expected)
    in_16_bits = ops.fold(layer, torch.bfloat16)(x.bfloat16())
    torch.testing.assert_close(in_16_bits.float(), expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("part", ["", "top_down", "visible.conv", "infrared.norm"])
def test_hooks_survive_folding(part):
    layer = with_statistics(ops.BiFusion(4)).eval()
    layer.get_submodule(part).register_forward_hook(lambda module, inputs, out: out * 2)
    maps = torch.randn(2, 1, 4, 3, 3)
    torch.testing.assert_close(ops.fold(layer)(*maps), layer(*maps))


def test_a_bi_fusion_with_a_wider_kernel_keeps_its_blends():
    layer = ops.BiFusion(4)
    layer.visible = ops.Conv(4, 2, 3)
    maps = torch.randn(2, 1, 4, 3, 3)
    torch.testing.assert_close(ops.fold(with_statistics(layer))(*maps), layer.eval()(*maps))


def test_batch_norm_in_a_sequential_is_folded_even_into_a_shared_convolution():
    conv = nn.Conv2d(4, 4, 3, groups=4)
    network = nn.Sequential(conv, nn.BatchNorm2d(4), nn.ReLU(), conv, nn.BatchNorm2d(4), conv)
    folded, x = ops.fold(with_statistics(network)), torch.randn(1, 4, 8, 8)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded)
    torch.testing.assert_close(folded(x), network.eval()(x))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.fuse, self.merge = ops.BiFusion(8), ops.Conv(16, 8, 3)

    def forward(self, x):
        fused = self.fuse(x, x.flip(1))
        return self.merge(fused, coarse=x[:, :, ::2, ::2], residual=fused)


@pytest.fixture
def network():
    return with_statistics(Network()).eval()


TRANSFORMS = {
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "trace": lambda module, x: torch.jit.trace(module, x),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "pickle": lambda module, x: pickle.loads(pickle.dumps(module)),
    "deepcopy": lambda module, x: copy.deepcopy(module),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_folded_network_survives(transform, network, device):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    example, x = torch.randn(2, 2, 8, 4, 6).to(device, dtype)
    transformed = TRANSFORMS[transform](ops.fold(copy.deepcopy(network).to(device), dtype), example)
    expected = network.double()(x.cpu().double())
    limit = 2 * TOLERANCES[dtype] * expected.abs().max().item()  # of three layers
    torch.testing.assert_close(transformed(x).cpu().double(), expected, rtol=0, atol=limit)


def test_the_op_keeps_torchs_rules(device):
    layer = ops.fold(ops.Conv(8, 4, 3, 2).to(device), kernel_dtypes(device)[0])
    x = torch.randn(2, 4, 6, 4).to(layer.weight)
    arguments = [x], x[:, :, :3, :2], layer.weight, layer.bias, x[:, :, :3, :2], 2
    torch.library.opcheck(torch.ops.ivyolo._conv_silu.default, arguments)


def test_the_weights_are_its_state(network):
    x = torch.randn(1, 8, 4, 4)
    with torch.inference_mode():
        other = ops.fold(Network())
    assert not torch.allclose(other(x), network(x))
    other.load_state_dict(ops.fold(network).state_dict())
    torch.testing.assert_close(other(x), network(x))
    torch.testing.assert_close(other.double()(x.double()).float(), network(x))
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict({})


def test_the_back_end_is_chosen_at_each_call(network):
    def runs_the_kernel(folded, backend):
        with ops.use_backend(backend), torch.profiler.profile() as profile:
            folded(torch.randn(1, 8, 4, 4))
        return "ivyolo::_conv_silu" in {event.name for event in profile.events()}

    with ops.use_backend("reference"):
        folded = ops.fold(network)
    assert runs_the_kernel(folded, "auto") == has_conv_kernel(torch.device("cpu"), torch.float32)
    assert not runs_the_kernel(folded, "reference")
    with ops.use_backend("fused"), pytest.raises(RuntimeError, match="no convolution kernel"):
        folded.double()(torch.randn(1, 8, 4, 4).double())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, network, device):
    x = torch.randn(1, 8, 4, 4)
    expected = network(x)
    with torch.autocast(device.type, dtype):
        result = ops.fold(network.to(device))(x.to(device))
    assert result.dtype == dtype
    limit = 2 * TOLERANCES[dtype] * expected.abs().max().item()  # of three layers
    torch.testing.assert_close(result.cpu().float(), expected, rtol=0, atol=limit)


def test_a_gradient_passes_through_to_the_input(network):
    x = torch.randn(1, 8, 4, 4, requires_grad=True)
    ours, expected = (torch.autograd.grad(f(x).sum(), x) for f in (ops.fold(network), network))
    torch.testing.assert_close(ours, expected)
