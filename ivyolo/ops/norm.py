"""Batch norm in training mode, fused with the SiLU that follows it. The reference is torch's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ivyolo.ops import _checks, _native
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._native import addresses
from ivyolo.ops._registry import below_autograd, register
from ivyolo.ops._tensors import acc_dtype, as_parameter, cast, is_channels_last

_LAST = torch.channels_last


def norm_silu(x: Tensor, norm: nn.Module) -> Tensor:
    """``silu(norm(x))``, in two passes and keeping only ``x`` where ``norm`` is a batch norm that
    is training on a channels-last map."""
    plain = type(norm) is nn.BatchNorm2d and norm.training and norm.affine
    if not (plain and norm.momentum is not None and is_channels_last(x) and use_kernel(x)):
        return nn.functional.silu(norm(x))
    return _train(x, norm)


def _train(x: Tensor, norm: Any) -> Tensor:
    out, statistics = _op(x, norm.weight, norm.bias, norm.eps)
    if norm.track_running_stats:  # num_batches_tracked matters only without a momentum
        count, keep = x.numel() // x.shape[1], 1 - norm.momentum
        mean, variance = statistics.unbind()
        norm.running_mean.lerp_(cast(mean, norm.running_mean.dtype), norm.momentum)
        norm.running_var.mul_(keep).add_(variance, alpha=norm.momentum * count / max(count - 1, 1))
    return out


def _allocate(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """A map like ``x``, and two numbers for each channel."""
    _checks.batch_norm_silu(x, weight, bias, eps)
    by_channel = torch.empty((2, x.shape[1]), dtype=acc_dtype(x), device=x.device)
    return torch.empty_like(x, memory_format=_LAST), by_channel


def _run(name: str, tensors: tuple[Tensor, ...], *settings: float) -> None:
    channels = tensors[0].shape[1]
    sizes = tensors[0].numel() // channels, channels
    if _native.on_gpu(tensors[0]):
        getattr(_native.load("triton"), name)(*tensors, *sizes, *settings)
    else:
        _native.call_cpu(name, tensors[0], *addresses(*tensors), *sizes, *settings)


def _forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    results = _allocate(x, weight, bias, eps)
    inputs = x.contiguous(memory_format=_LAST), as_parameter(weight, x), as_parameter(bias, x)
    _run("batch_norm_silu", (*inputs, *results), eps)
    return results


def _allocate_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    results = _allocate(x, weight, bias, eps)
    _checks.like("grad", grad, x)
    _checks.like("statistics", statistics, results[1])
    return results


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    results = _allocate_gradients(grad, x, weight, bias, statistics, eps)
    # A concatenation hands back a slice of its channels, which is read where it lies.
    (_, channels, height, width), pitch = x.shape, grad.stride(3)
    if grad.stride() != (height * width * pitch, 1, width * pitch, pitch):
        grad, pitch = grad.contiguous(memory_format=_LAST), channels
    parameters = (as_parameter(tensor, x) for tensor in (weight, bias, statistics))
    tensors = grad, x.contiguous(memory_format=_LAST), *parameters, *results
    _run("batch_norm_silu_backward", tensors, pitch, eps)
    return results


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, ...]:
        out, statistics = below_autograd(_op, x, weight, bias, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.mark_non_differentiable(statistics)
        return out, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        grad_x, by_channel = _backward_op(grad, x, weight, bias, statistics, ctx.eps)
        grad_weight, grad_bias = by_channel.unbind()
        return grad_x, cast(grad_weight, weight.dtype), cast(grad_bias, bias.dtype), None


_op = register(
    "_batch_norm_silu(Tensor x, Tensor weight, Tensor bias, float eps) -> (Tensor, Tensor)",
    _forward,
    _allocate,
    _Gradient.apply,
)
_backward_op = register(
    "_batch_norm_silu_backward(Tensor grad, Tensor x, Tensor weight, Tensor bias,"
    " Tensor statistics, float eps) -> (Tensor, Tensor)",
    _backward,
    _allocate_gradients,
)
