"""The ops of Bi-Fusion and Shuffle-SPP, on each back end."""

import math

import pytest
import torch

from ivyolo import ops
from ivyolo.ops import _native

LAST = torch.channels_last
# Relative to the largest value. For 16 bits this is two roundings; the interpreter truncates.
TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=LAST),
    "every other column": lambda x: x.repeat_interleave(2, dim=3)[..., ::2],
    "a channels-last slice": lambda x: x.repeat(1, 2, 1, 1).contiguous(memory_format=LAST)[
        :, : x.shape[1]
    ],
}


# Each op's function, its number of maps, and its parameters' lengths for C channels.
OPS = {
    "fusion of 2": (lambda *t: ops.weighted_fusion(t[:-1], t[-1]), 2, lambda c: [2]),
    "fusion of 3": (lambda *t: ops.weighted_fusion(t[:-1], t[-1]), 3, lambda c: [3]),
    "fusion of 4": (lambda *t: ops.weighted_fusion(t[:-1], t[-1], eps=0.1), 4, lambda c: [4]),
    "cross": (ops.cross_fusion, 3, lambda c: [2]),
    "pool": (ops.pyramid_max_pool, 1, lambda c: []),
    "attention": (lambda *t: ops.shuffle_attention(*t, groups=3), 1, lambda c: [c // 6] * 4),
}


def arguments(name, shape, dtype=torch.float32, layout="contiguous", device="cpu"):
    _, maps, lengths = OPS[name]
    inputs = [LAYOUTS[layout](torch.randn(shape).to(device, dtype)) for _ in range(maps)]
    wide = torch.promote_types(dtype, torch.float32)
    return inputs + [(torch.rand(n) + 0.1).to(device, wide) for n in lengths(shape[1])]


def run(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    random = torch.Generator().manual_seed(1)
    grads = [(torch.randint(-8, 9, o.shape, generator=random) / 8).to(o) for o in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]


def assert_agree(ours, exact, tolerance):
    for result, expected in zip(ours, exact, strict=True):
        scale = expected.detach().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        if expected.dim() == 1:
            # A parameter's gradient is a sum over the map, and rounds so even if it cancels.
            scale = max(scale, math.sqrt(ours[0].numel()) / 20)
        torch.testing.assert_close(
            result.cpu().double(), expected, rtol=0, atol=tolerance * scale, equal_nan=True
        )


def check(function, inputs, tolerance=None):
    """Against the reference in float64."""
    ours = run(function, inputs)
    with ops.use_backend("reference"):
        exact = run(function, [tensor.cpu().double().contiguous() for tensor in inputs])
    assert_agree(ours, exact, tolerance or TOLERANCES[inputs[0].dtype])
    return ours


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", OPS)
def test_every_dtype_and_layout(layer_device, name, dtype, layout):
    shape = (1, 6, 3, 5) if name == "pool" else (2, 42, 5, 7)
    out = check(OPS[name][0], arguments(name, shape, dtype, layout, layer_device))[0]
    assert out.dtype == dtype
    assert out.is_contiguous(
        memory_format=LAST if layout == "channels-last" else torch.contiguous_format
    )


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((0, 6, 3, 4), "contiguous"),
        ((0, 6, 3, 4), "channels-last"),
        ((2, 6, 1, 1), "channels-last"),  # both layouts at once
        ((1, 6, 35, 1), "contiguous"),  # more than one band of rows
        ((2, 18, 2, 9), "channels-last"),  # more than one strip, and a partial block of channels
        ((1, 6, 3, 4), "every other column"),
        ((1, 6, 3, 4), "a channels-last slice"),
    ],
)
@pytest.mark.parametrize("name", ["fusion of 3", "cross", "pool", "attention"])
def test_odd_shapes_and_views(layer_device, name, shape, layout):
    check(OPS[name][0], arguments(name, shape, layout=layout, device=layer_device))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("name", OPS)
def test_large_maps_on_any_threads_and_instructions(name, layout):
    inputs = arguments(name, (3, 54, 37, 41), layout=layout)
    first, threads = check(OPS[name][0], inputs), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.testing.assert_close(run(OPS[name][0], inputs), first, rtol=0, atol=0)
        for level in (0, 1):
            _native.load("cpu").limit_isa(level)
            check(OPS[name][0], inputs)
    finally:
        torch.set_num_threads(threads)
        _native.load.cache_clear()


@pytest.mark.parametrize("name", OPS)
def test_gradcheck(name, device):
    inputs = [
        t.requires_grad_() for t in arguments(name, (2, 6, 3, 2), torch.float64, device=device)
    ]
    with ops.use_backend("fused"):
        assert torch.autograd.gradcheck(OPS[name][0], inputs)


@pytest.mark.parametrize("weights", [(-1.0, 2.0), (0.0, 0.0), (0.0, 1.0), (math.nan, 1.0)])
def test_weights_pass_through_a_relu(layer_device, weights):
    for name in ("fusion of 2", "cross"):
        *maps, _ = arguments(name, (1, 6, 20, 20), device=layer_device)
        ours = run(OPS[name][0], [*maps, torch.tensor(weights, device=layer_device)])
        with ops.use_backend("reference"):
            exact = run(
                OPS[name][0], [*(m.cpu().double() for m in maps), torch.tensor(weights).double()]
            )
        assert_agree(ours[:-1], exact[:-1], 2e-5)
        torch.testing.assert_close(
            ours[-1].cpu().double(), exact[-1], rtol=1e-4, atol=1e-4, equal_nan=True
        )


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("size", [1, 3, 5, 9])
def test_pool_ties_go_where_torch_sends_them(layer_device, size, layout):
    x = torch.randint(-1, 2, (1, 3, 7, 8)).float()
    x[0, 1] = -math.inf
    x[0, 2] = x[0, 2].clamp(max=0) * torch.randn(7, 8).sign().clamp(min=0)  # zeros of both signs
    check(lambda x: ops.pyramid_max_pool(x, size), [LAYOUTS[layout](x).to(layer_device)])


def test_pool_spreads_nan(layer_device):
    x = torch.randn(1, 2, 3, 20)
    x[0, 0, 1, 3], x[0, 0, 1, 4], x[0, 1, 2, 19] = -math.nan, math.inf, math.nan
    check(ops.pyramid_max_pool, [x.to(layer_device)])


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_attention_keeps_its_variance_under_a_large_mean(layer_device, layout):
    x, *parameters = arguments("attention", (1, 6, 30, 30), layout=layout, device=layer_device)
    function = OPS["attention"][0]
    with ops.use_backend("reference"):
        exact = function((x + 1000).cpu().double(), *(p.cpu() for p in parameters))
    assert_agree([function(x + 1000, *parameters)], [exact], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_conversions_round_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    other = every.roll(12345)
    ours = ops.weighted_fusion([every, other], torch.ones(2), eps=0)
    expected = (every.float() / 2 + other.float() / 2).to(dtype)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["fusion of 3", "cross"])
def test_the_weights_gradient_adds_up_many_blocks(layer_device, name, monkeypatch):
    fusion = pytest.importorskip("ivyolo.ops._triton.fusion")
    monkeypatch.setattr(fusion, "_DOT_ROWS", 2)  # so that five blocks take three rounds
    check(OPS[name][0], arguments(name, (1, 6, 40, 40), device=layer_device))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_attention_over_many_blocks_of_pixels(layer_device, layout):
    inputs = arguments("attention", (1, 6, 17, 31), layout=layout, device=layer_device)
    check(OPS["attention"][0], inputs)
