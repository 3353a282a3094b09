"""Batch norm in training mode, fused with the SiLU that follows it. The reference is torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo.ops import _checks, _native, tuning
from ivyolo.ops._backend import current_backend, use_kernel
from ivyolo.ops._hooks import can_bypass
from ivyolo.ops._kernels import layer_kernels
from ivyolo.ops._pixels import with_pixel_stride
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, below_autograd, register
from ivyolo.ops._tensors import acc_dtype, as_parameter, cast, is_channels_last, is_eager

_CHANNELS_LAST = torch.channels_last
_INT64 = frozenset({torch.int64})


def norm_silu(x: Tensor, norm: nn.Module) -> Tensor:
    """``silu(norm(x))``, with the same effect on ``norm``'s running statistics and its count.

    It is fused where ``norm`` is a plain ``BatchNorm2d`` in training mode, without hooks, and ``x``
    is channels-last. It then takes two passes, and keeps only ``x`` for the backward pass.
    """
    if not (can_fuse(norm) and is_channels_last(x) and use_kernel(x)):
        return _with_torch(x, norm)
    if not (is_eager(x) and _native.on_gpu(x) and current_backend() == "auto"):
        return _fused(x, norm)

    channels = x.shape[1]
    pixels = tuning.size_class(x.numel() // channels)
    key = f"batch norm: {channels} channels, {pixels} pixels, {x.dtype}"
    tolerance = tuning.TOLERANCES[x.dtype]
    if tuning.choose(x.device, key, lambda: _trials(x, norm), tolerance) != tuning.TORCH:
        with tuning.falling_back(x.device, key):
            return _fused(x, norm)
    return _with_torch(x, norm)


def can_fuse(norm: Any) -> bool:
    """Whether the kernel does all that calling ``norm`` would do."""
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.affine
        and norm.momentum is not None
        and can_bypass(norm)
    )


def _with_torch(x: Tensor, norm: nn.Module) -> Tensor:
    return functional.silu(norm(x))


def _fused(x: Tensor, norm: Any) -> Tensor:
    running = None, None, None
    if norm.track_running_stats:
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    # A step has a hundred of these, and each trip through the dispatcher takes microseconds.
    run = _EagerGradient.apply if is_eager(x) else _op
    out, _ = run(x, norm.weight, norm.bias, *running, norm.momentum, norm.eps)
    return out


def _trials(x: Tensor, norm: Any) -> dict[str, tuning.Candidate]:
    """Both directions of each path, on a layer of its own and on made-up values.

    The real map may be constant or not finite, when rounding alone would decide the comparison.
    """
    with torch.inference_mode(False):
        generator = torch.Generator(x.device).manual_seed(0)
        sample = torch.empty_like(x).detach().normal_(1, 2, generator=generator).requires_grad_()
        grad = torch.empty_like(sample).normal_(generator=generator)

    def trial(path: Callable[[Tensor, nn.Module], Tensor]) -> tuning.Candidate:
        with torch.inference_mode(False):
            layer = nn.BatchNorm2d(x.shape[1], norm.eps, device=x.device, dtype=acc_dtype(x))

        def run() -> list[Tensor]:
            # These hooks shield the trial from others, such as those of activation checkpointing.
            unchanged = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
            with torch.inference_mode(False), torch.enable_grad(), unchanged:
                out = path(sample, layer)
                grads = torch.autograd.grad(out, [sample, layer.weight, layer.bias], grad)
            return [out.detach(), *grads]

        return run

    return {tuning.TORCH: trial(_with_torch), "fused": trial(_fused)}


def _allocate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The result, and the batch's mean and biased variance as ``[2, channels]``."""
    _checks.batch_norm_silu(x, weight, bias, eps)
    if not (running_mean is None and running_var is None and batches is None):
        if running_mean is None or running_var is None or batches is None:
            raise ValueError("running_mean, running_var and batches must be given together")
        _checks.tensor("running_mean", running_mean, x, weight.shape)
        _checks.tensor("running_var", running_var, x, weight.shape)
        _checks.tensor("batches", batches, x, (), _INT64)
    statistics = torch.empty((2, x.shape[1]), dtype=acc_dtype(x), device=x.device)
    return torch.empty_like(x, memory_format=_CHANNELS_LAST), statistics


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    out, statistics = _allocate(x, weight, bias, running_mean, running_var, batches, momentum, eps)
    mean = None if running_mean is None else as_parameter(running_mean, x)
    variance = None if running_var is None else as_parameter(running_var, x)
    layer_kernels(x).batch_norm_silu(
        x=x.contiguous(memory_format=_CHANNELS_LAST),
        weight=as_parameter(weight, x),
        bias=as_parameter(bias, x),
        running_mean=mean,
        running_var=variance,
        batches=batches,
        out=out,
        statistics=statistics,
        momentum=momentum,
        eps=eps,
    )
    for buffer, updated in ((running_mean, mean), (running_var, variance)):
        if buffer is not None and updated is not None and updated is not buffer:
            buffer.copy_(updated)  # it is of another dtype, so the kernel was given a copy
    return out, statistics


def _allocate_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    _checks.batch_norm_silu(x, weight, bias, eps)
    _checks.like("grad", grad, x)
    _checks.tensor("statistics", statistics, x, (2, x.shape[1]))
    grad_weight = torch.empty(x.shape[1], dtype=acc_dtype(x), device=x.device)
    grad_x = torch.empty_like(x, memory_format=_CHANNELS_LAST)
    return grad_x, grad_weight, torch.empty_like(grad_weight)


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_weight, grad_bias = _allocate_gradients(grad, x, weight, bias, statistics, eps)
    # A concatenation hands back a slice of its channels, which is read where it lies.
    grad, grad_row_stride = with_pixel_stride(grad)
    layer_kernels(x).batch_norm_silu_backward(
        grad=grad,
        x=x.contiguous(memory_format=_CHANNELS_LAST),
        weight=as_parameter(weight, x),
        bias=as_parameter(bias, x),
        statistics=as_parameter(statistics, x),
        grad_x=grad_x,
        grad_weight=grad_weight,
        grad_bias=grad_bias,
        grad_row_stride=grad_row_stride,
        eps=eps,
    )
    return grad_x, grad_weight, grad_bias


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, *_, ctx.eps = arguments
    _, statistics = results
    ctx.save_for_backward(x, weight, bias, statistics)
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient for the statistics


class _Gradient(torch.autograd.Function):
    """The gradient of the registered op. ``forward`` takes the op's arguments."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        results = below_autograd(_op, *arguments)
        _save(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        no_gradients = (None,) * 5
        if grad is None:
            return None, None, None, *no_gradients
        x, weight, bias, statistics = ctx.saved_tensors
        # With gradients enabled a second derivative may follow, which the op refuses.
        run = _backward if is_eager(grad) and not torch.is_grad_enabled() else _backward_op
        grad_x, grad_weight, grad_bias = run(grad, x, weight, bias, statistics, ctx.eps)
        return grad_x, cast(grad_weight, weight.dtype), cast(grad_bias, bias.dtype), *no_gradients


class _EagerGradient(_Gradient):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        results = _forward(*arguments)
        _save(ctx, arguments, results)
        return results


_op = register(
    "_batch_norm_silu(Tensor x, Tensor weight, Tensor bias, Tensor(a!)? running_mean,"
    " Tensor(b!)? running_var, Tensor(c!)? batches, float momentum, float eps) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_allocate,
    autograd=_Gradient.apply,
)
_backward_op = register(
    "_batch_norm_silu_backward(Tensor grad, Tensor x, Tensor weight, Tensor bias,"
    " Tensor statistics, float eps) -> (Tensor, Tensor, Tensor)",
    kernel=_backward,
    fake=_allocate_gradients,
    gradient=NO_SECOND_DERIVATIVE,
)
