"""Fused batch norm with SiLU on each back end, against torch's own in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ivyolo import ops
from ivyolo.ops import _native
from ivyolo.ops.norm import norm_silu
from tests.ops.test_layers import TOLERANCES


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def effects(function, x, norm):
    """The result, the gradients and the buffers. The gradient comes as a slice of a wider map."""
    x = x.detach().requires_grad_()
    out = function(x, norm)
    wider = torch.cat((out, x.detach()), dim=1)
    grad = torch.arange(wider.numel()).sin().bfloat16().view(wider.shape).to(wider)
    grads = torch.autograd.grad(wider, [x, norm.weight, norm.bias], channels_last(grad))
    return [out, *grads, *norm.buffers()]


def compare(shape, dtype, device, norm_dtype=None, **settings):
    exact = nn.BatchNorm2d(shape[1], **{"momentum": 0.3, **settings}).double()
    exact.weight.data.uniform_(0.5, 2)
    exact.bias.data.normal_()
    ours = copy.deepcopy(exact).to(device, norm_dtype or torch.promote_types(dtype, torch.float32))
    x = channels_last((torch.randn(shape) + 20).to(dtype))  # a large mean must not cost digits
    expected = effects(lambda x, norm: functional.silu(norm(x)), x.double(), exact)
    for result, wanted in zip(effects(norm_silu, x.to(device), ours), expected, strict=True):
        limit = TOLERANCES[dtype] * wanted.abs().max().item()
        torch.testing.assert_close(result.cpu().to(wanted.dtype), wanted, rtol=0, atol=limit)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(2, 16, 9, 31), (3, 21, 2, 3)])
def test_it_equals_torchs_batch_norm(layer_device, shape, dtype):
    compare(shape, dtype, layer_device)


def test_programs_that_take_several_blocks_of_rows(layer_device, monkeypatch):
    """A program takes more than one block from 32,769 rows on, or here from 257."""
    shape = 3, 5, 13, 17
    if layer_device.type == "cuda":
        shape = 3, 5, 130, 170
    elif _native.on_gpu(torch.empty(0)):
        from ivyolo.ops._triton import norm

        monkeypatch.setattr(norm, "_PARTS", norm.tl.constexpr(2))
    compare(shape, torch.float32, layer_device)


@pytest.mark.parametrize(
    "settings", [{"track_running_stats": False}, {"momentum": None}, {"norm_dtype": torch.float16}]
)
def test_other_settings(layer_device, settings):
    compare((2, 5, 3, 4), torch.float16, layer_device, **settings)


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooks_run(kind, is_global):
    layer, called = ops.Conv(3, 4), []
    if is_global:
        register = getattr(nn.modules.module, f"register_module_{kind}")
    else:
        register = getattr(layer.norm, f"register_{kind}")
    with register(lambda module, *tensors: called.append(module)):
        layer(channels_last(torch.randn(2, 3, 4, 4))).sum().backward()
    assert layer.norm in called


def test_torch_runs_no_kernel_of_its_own_round_it():
    norm = nn.BatchNorm2d(4)
    x = channels_last(torch.randn(2, 4, 3, 3)).requires_grad_()
    grad = torch.ones_like(x)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(norm_silu(x, norm), [x, *norm.parameters()], grad)
    names = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert names
    assert all("empty" in name for name in names), names


def test_a_tracer_sees_both_ops():
    norm = nn.BatchNorm2d(4)
    example, x = (channels_last(torch.randn(2, 4, 3, 3)).requires_grad_() for _ in range(2))

    def gradient(x):
        return torch.autograd.grad(norm_silu(x, norm).square().sum(), x)

    torch.testing.assert_close(make_fx(gradient)(example)(x), gradient(x))


def test_a_second_derivative_is_refused():
    x = channels_last(torch.randn(2, 4, 3, 3)).requires_grad_()
    (grad,) = torch.autograd.grad(norm_silu(x, nn.BatchNorm2d(4)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def test_it_keeps_the_rules_of_a_torch_op(device):
    norm = nn.BatchNorm2d(4).to(device)
    x = channels_last(torch.randn(2, 4, 3, 3, device=device)).requires_grad_()
    arguments = x, norm.weight, norm.bias, *norm.buffers(), 0.1, 1e-3
    torch.library.opcheck(torch.ops.ivyolo._batch_norm_silu.default, arguments)

    compiled_norm = copy.deepcopy(norm)
    compiled = torch.compile(norm_silu, fullgraph=True, backend="aot_eager")
    with ops.use_backend("fused"):
        torch.testing.assert_close(effects(compiled, x, compiled_norm), effects(norm_silu, x, norm))
    assert compiled_norm.num_batches_tracked > 0


def test_torch_func_differentiates_it():
    norm = nn.BatchNorm2d(4, track_running_stats=False)
    x = channels_last(torch.randn(2, 4, 3, 3)).requires_grad_()

    def loss(x):
        return norm_silu(x, norm).square().sum()

    torch.testing.assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])
