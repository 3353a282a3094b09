"""The CPU's training convolution against torch's autograd in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ivyolo import IVYOLO, ModelConfig, ops
from ivyolo.ops import _cpu_conv, _native
from ivyolo.ops.conv_block import ConvSequence, try_conv_block
from tests.ops.test_layers import TOLERANCES

pytestmark = pytest.mark.skipif(
    not _cpu_conv.supports(torch.float32), reason="this CPU has no convolution kernel"
)
ACTIVATIONS = {"silu": functional.silu, "relu": functional.relu, "none": lambda z: z}

CASES = {
    "one group": {"widths": [16], "outputs": 16, "size": 3},
    "the visible stem": {
        "widths": [3],
        "outputs": 16,
        "size": 3,
        "stride": 2,
        "shape": (2, 12, 18),
    },
    "the infrared stem": {"widths": [1], "outputs": 32, "size": 3, "stride": 2},
    "ragged groups in several blocks": {"widths": [53], "outputs": 67, "size": 3},
    "a stride on odd sides": {"widths": [20], "outputs": 48, "size": 3, "stride": 2},
    "pixels that no tap reads": {"widths": [8], "outputs": 5, "size": 1, "stride": 3},
    "a window wider than the map": {"widths": [5], "outputs": 7, "size": 7, "shape": (5, 2, 1)},
    "a lone image": {"widths": [7], "outputs": 9, "size": 5, "stride": 2, "shape": (1, 11, 6)},
    "slices and a residual": {"widths": [16, 5, 33], "outputs": 32, "size": 1, "residual": True},
    "upsampling": {"widths": [16], "coarse": 19, "outputs": 24, "size": 1, "shape": (3, 6, 10)},
    "upsampling under a window": {
        "widths": [3, 4],
        "coarse": 16,
        "outputs": 8,
        "size": 3,
        "stride": 2,
        "shape": (2, 10, 6),
    },
    "several bands": {"widths": [32], "outputs": 32, "size": 3, "shape": (3, 21, 150)},
    "several bands with a stride": {
        "widths": [24],
        "outputs": 8,
        "size": 5,
        "stride": 2,
        "shape": (2, 41, 200),
    },
    "depthwise": {"widths": [70], "outputs": 70, "size": 3, "groups": 70, "activation": "none"},
    "depthwise with a stride": {
        "widths": [32],
        "outputs": 32,
        "size": 5,
        "stride": 2,
        "groups": 32,
    },
    "several bands with upsampling": {
        "widths": [16],
        "coarse": 48,
        "outputs": 16,
        "size": 3,
        "shape": (2, 22, 160),
    },
    "row pairs on a single row": {"widths": [17], "outputs": 16, "size": 3, "shape": (4, 1, 5)},
    "relu": {"widths": [16], "outputs": 21, "size": 1, "activation": "relu"},
    "a bias in place of the norm": {"widths": [32], "outputs": 65, "size": 1, "activation": None},
}


def channels_last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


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

    def compare(self, results):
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
    case = Case(dtype, **CASES[name])
    case.compare(case.effects(try_conv_block, dtype))


@pytest.mark.parametrize("name", ["several bands", "several bands with a stride", "a lone image"])
def test_each_number_of_threads_is_right_and_repeats(name, dtype):
    case, threads = Case(dtype, **CASES[name]), torch.get_num_threads()
    try:
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            first, second = (case.effects(try_conv_block, dtype) for _ in range(2))
            torch.testing.assert_close(first, second, rtol=0, atol=0)
            torch.set_num_threads(1)
            case.compare(first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("frozen", ["weight", "a source", "both"])
def test_only_the_wanted_gradients_are_taken(frozen, dtype):
    case = Case(dtype, **CASES["upsampling under a window"])

    def freezing(function):
        def run(conv, norm, activation, maps, coarse, residual):
            conv.requires_grad_(frozen == "a source")
            for x in {"weight": [], "a source": maps[:1], "both": [coarse, *maps]}[frozen]:
                x.requires_grad_(False)
            return function(conv, norm, activation, maps, coarse, residual)

        return run

    case.steps = freezing(case.steps)
    case.compare(case.effects(freezing(try_conv_block), dtype))


def test_silus_slope_is_right_far_from_zero(dtype):
    """With a scale of 0 each channel's z is its bias, whose gradient is then the slope there."""
    z = torch.cat((torch.linspace(-13, 13, 1000), torch.tensor([-1e4, 1e4])))
    layer = ops.Conv(2, len(z))
    layer.norm.weight.data.zero_()
    layer.norm.bias.data.copy_(z)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        layer(channels_last(1, 2, 2, 2)).sum().backward()
    exact = z.double().requires_grad_()
    functional.silu(exact).sum().backward()
    limit = 8e-4 if dtype == torch.bfloat16 else TOLERANCES[dtype]
    torch.testing.assert_close(layer.norm.bias.grad.double() / 4, exact.grad, rtol=0, atol=limit)


def test_a_large_mean_costs_no_digits():
    layer = ops.Conv(2, 1)
    layer.conv.weight.data.copy_(torch.tensor([1.0, 0]).view(1, 2, 1, 1))
    layer.norm.momentum = 1.0
    x = channels_last(2, 2, 30, 30) + 1000
    layer(x)
    assert layer.norm.running_var.item() == pytest.approx(x[:, 0].double().var().item(), rel=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_reaches_the_result_and_the_gradients(activation, dtype):
    case = Case(dtype, widths=[4], outputs=4, size=3, activation=activation)
    case.maps[0][1, 2, 3, 4] = torch.nan
    out, *_, grad_weight, _, _ = case.effects(try_conv_block, dtype)
    assert out.isnan().all()
    assert grad_weight.isnan().all()


def sequence():
    conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)
    return ConvSequence(conv, nn.BatchNorm2d(4), nn.ReLU())


def test_the_networks_convolutions_all_take_the_kernel():
    for backbone in (None, "mobilenetv4_conv_small"):
        network = IVYOLO(ModelConfig(["a"], backbone=backbone))
        with torch.profiler.profile() as profile:
            network(channels_last(2, 3, 64, 64), channels_last(2, 1, 64, 64))
        assert not [event.name for event in profile.events() if "convolution" in event.name]


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block[1].eval(),
        lambda block: block[0].register_forward_hook(lambda module, inputs, out: out.square()),
        lambda block: block[1].register_forward_hook(lambda module, inputs, out: out + 1),
        lambda block: block[2].register_forward_hook(lambda module, inputs, out: out + 1),
        lambda block: block.add_module("0", nn.Conv2d(4, 4, 3, padding=2, dilation=2, bias=False)),
        lambda block: block.add_module("0", nn.Conv2d(4, 4, 1, groups=2, bias=False)),
        lambda block: block.add_module("0", nn.Conv2d(4, 4, 1)),
        lambda block: block.add_module("0", nn.Identity()),
        lambda block: block.add_module("1", nn.GroupNorm(2, 4)),
        lambda block: block.add_module("1", nn.BatchNorm2d(4, track_running_stats=False)),
        lambda block: block.add_module("2", nn.Tanh()),
        lambda block: block.add_module("2", nn.SiLU()),
        lambda block: block.append(nn.Tanh()),
        lambda block: nn.utils.parametrizations.weight_norm(block[0]),
    ],
)
def test_a_changed_layer_does_what_its_modules_say(change):
    block, x = sequence(), channels_last(2, 4, 5, 5)
    change(block)
    plain = nn.Sequential(*copy.deepcopy(block))
    torch.testing.assert_close(block(x), plain(x))
    torch.testing.assert_close(list(block.buffers()), list(plain.buffers()))


def test_it_can_be_compiled_transformed_traced_and_checkpointed():
    block, x = sequence(), channels_last(2, 4, 5, 5).requires_grad_()
    block[1] = nn.BatchNorm2d(4, track_running_stats=False)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), block(x))
    (expected,) = torch.autograd.grad(block(x).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: block(x).sum())(x), expected)
    traced = make_fx(lambda x: torch.autograd.grad(block(x).sum(), x)[0])(x)
    assert torch.equal(traced(x), expected)
    (recomputed,) = torch.autograd.grad(checkpoint(block, x, use_reentrant=False).sum(), x)
    assert torch.equal(recomputed, expected)


def test_a_second_derivative_is_refused():
    x = channels_last(2, 4, 3, 3).requires_grad_()
    (grad,) = torch.autograd.grad(sequence()(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def op_arguments(**changes):
    norm = nn.BatchNorm2d(4)
    arguments = {
        "sources": [channels_last(2, 3, 2, 2), channels_last(2, 2, 4, 4).requires_grad_()],
        "upsamples": True,
        "weight": torch.randn(4, 5, 3, 3, requires_grad=True),
        "scale": norm.weight,
        "bias": norm.bias,
        "stride": 1,
        "activation": "silu",
        "eps": 1e-3,
        "residual": channels_last(2, 4, 4, 4).requires_grad_(),
        **dict(norm.named_buffers()),
        "momentum": 0.1,
    }
    return tuple((arguments | changes).values())


def test_it_keeps_the_rules_of_a_torch_op():
    torch.library.opcheck(torch.ops.ivyolo._conv_block.default, op_arguments())


@pytest.mark.parametrize(
    "changes",
    [
        {"sources": []},
        {"upsamples": False},
        {"weight": torch.ones(4, 6, 3, 3)},
        {"weight": torch.ones(4, 5, 2, 2)},
        {"scale": None},
        {"bias": torch.ones(5)},
        {"stride": 0},
        {"stride": 1 << 30},
        {"activation": "tanh"},
        {"residual": torch.ones(2, 4, 4, 5)},
        {"running_mean": None},
        {"running_var": torch.ones(8)[::2]},
    ],
)
def test_bad_arguments_are_refused(changes):
    with pytest.raises(ValueError, match=r"must|need|cannot|does not fit|too long"):
        torch.ops.ivyolo._conv_block(*op_arguments(**changes))
