"""Shuffle attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ivyolo.ops import _checks, _native, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._native import addresses
from ivyolo.ops._registry import below_autograd, register
from ivyolo.ops._tensors import (
    acc_dtype,
    as_parameter,
    cast,
    dense_like,
    empty_like,
    is_channels_last,
)


def shuffle_attention(
    x: Tensor,
    channel_weight: Tensor,
    channel_bias: Tensor,
    spatial_weight: Tensor,
    spatial_bias: Tensor,
    groups: int,
    eps: float = 1e-5,
) -> Tensor:
    """Gate half of each group of channels by its mean, half by its pixels, then shuffle them.

    ``x`` is ``[N, C, H, W]``, and each parameter has length ``k = C / (2 * groups)``. The first
    ``k`` channels of a group become ``x * sigmoid(channel_weight * mean(x) + channel_bias)``, the
    others ``x * sigmoid(spatial_weight * norm(x) + spatial_bias)``, with the mean and the norm
    taken over each plane (Eq. 6 to 8). Output channel ``2i + j`` is then channel ``j * C/2 + i``.
    The result has the dtype and memory format of ``x``.
    """
    op = _op if use_kernel(x) else reference.shuffle_attention
    return op(x, channel_weight, channel_bias, spatial_weight, spatial_bias, groups, eps)


class ShuffleAttention(nn.Module):
    """:func:`shuffle_attention` with learned parameters. Weights start at 0 and biases at 1."""

    def __init__(self, channels: int, groups: int = 8, eps: float = 1e-5) -> None:
        super().__init__()
        width = _checks.attention_width(channels, groups)
        self.groups, self.eps = groups, eps
        self.channel_weight = nn.Parameter(torch.zeros(width))
        self.channel_bias = nn.Parameter(torch.ones(width))
        self.spatial_weight = nn.Parameter(torch.zeros(width))
        self.spatial_bias = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        gates = self.channel_weight, self.channel_bias, self.spatial_weight, self.spatial_bias
        return shuffle_attention(x, *gates, self.groups, self.eps)


def _unpack(arguments: tuple[Any, ...]) -> tuple[list[Tensor], int, float]:
    """The op's arguments after ``x``: its four parameters, ``groups`` and ``eps``."""
    return list(arguments[:4]), arguments[4], arguments[5] if len(arguments) > 5 else 1e-5


def _allocate(x: Tensor, *arguments: Any) -> Tensor:
    _checks.shuffle_attention(x, *_unpack(arguments))
    return empty_like(x)


def _sizes(x: Tensor, groups: int) -> tuple[int, int, int, bool, int]:
    batch, channels, height, width = x.shape
    return batch, channels, height * width, is_channels_last(x), channels // (2 * groups)


def _forward(x: Tensor, *arguments: Any) -> Tensor:
    out = _allocate(x, *arguments)
    parameters, groups, eps = _unpack(arguments)
    (x,), parameters = dense_like(out, x), [as_parameter(p, x) for p in parameters]
    if _native.on_gpu(x):
        _native.load("triton").shuffle_attention(x, parameters, out, *_sizes(out, groups), eps)
    else:
        pointers = x.data_ptr(), addresses(*parameters), out.data_ptr()
        _native.call_cpu("shuffle_attention", x, *pointers, *_sizes(out, groups), eps)
    return out


def _allocate_gradients(
    grad: Tensor, x: Tensor, parameters: list[Tensor], groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of ``x``, and each plane's share in those of its weight and its bias."""
    if len(parameters) != 4:
        raise ValueError(f"parameters must hold 4 tensors, not {len(parameters)}")
    _checks.shuffle_attention(x, parameters, groups, eps)
    _checks.like("grad", grad, x)
    shape = (x.shape[0] * groups, 2, parameters[0].shape[0], 2)
    return empty_like(x), torch.empty(shape, dtype=acc_dtype(x), device=x.device)


def _backward(
    grad: Tensor, x: Tensor, parameters: list[Tensor], groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    grad_x, shares = _allocate_gradients(grad, x, parameters, groups, eps)
    (grad, x), parameters = dense_like(grad_x, grad, x), [as_parameter(p, x) for p in parameters]
    sizes = _sizes(grad_x, groups)
    if x.numel() == 0:
        shares.zero_()
    elif _native.on_gpu(x):
        _native.load("triton").shuffle_attention_backward(
            grad, x, parameters, grad_x, shares, *sizes, eps
        )
    else:
        pointers = *addresses(grad, x), addresses(*parameters), *addresses(grad_x, shares)
        _native.call_cpu("shuffle_attention_backward", x, *pointers, *sizes, eps)
    return grad_x, shares


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, groups: int, eps: float, *tensors: Tensor) -> Tensor:
        ctx.settings = groups, eps
        ctx.save_for_backward(*tensors)
        return below_autograd(_op, *tensors, groups, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors
        grad_x, shares = _backward_op(grad, x, parameters, *ctx.settings)
        totals = shares.sum(0).transpose(1, 2).flatten(0, 1).unbind()
        return None, None, grad_x, *map(cast, totals, (p.dtype for p in parameters))


def _differentiate(x: Tensor, *arguments: Any) -> Tensor:
    parameters, groups, eps = _unpack(arguments)
    return _Gradient.apply(groups, eps, x, *parameters)


_op = register(
    "shuffle_attention(Tensor x, Tensor channel_weight, Tensor channel_bias, Tensor spatial_weight,"
    " Tensor spatial_bias, int groups, float eps=1e-5) -> Tensor",
    _forward,
    _allocate,
    _differentiate,
)
_backward_op = register(
    "_shuffle_attention_backward(Tensor grad, Tensor x, Tensor[] parameters, int groups, float eps)"
    " -> (Tensor, Tensor)",
    _backward,
    _allocate_gradients,
)
