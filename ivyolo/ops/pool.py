"""The pyramid max-pool, and the Shuffle-SPP layer around it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ivyolo.ops import _checks, _native, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._native import addresses
from ivyolo.ops._registry import below_autograd, register
from ivyolo.ops._tensors import dense_like, is_channels_last, layout_of
from ivyolo.ops.attention import ShuffleAttention
from ivyolo.ops.conv import Conv


def pyramid_max_pool(x: Tensor, kernel_size: int = 5) -> Tensor:
    """Stack ``x`` with three chained stride-1 max-pools of it, in one pass.

    Maps ``[N, C, H, W]`` to ``[N, 4C, H, W]`` in the memory format of ``x``. ``kernel_size`` is
    odd and at most 31. Among equal values the gradient goes where chained ``max_pool2d`` calls
    would send it. NaN beats every number. The backward pass keeps only the result.
    """
    if use_kernel(x):
        return _op(x, kernel_size)
    return reference.pyramid_max_pool(x, kernel_size)


class ShuffleSPP(nn.Module):
    """A 1x1 Conv to half the channels, :func:`pyramid_max_pool`, a 1x1 Conv, shuffle attention."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 5, groups: int = 8
    ) -> None:
        super().__init__()
        _checks.kernel_size(kernel_size)
        hidden = max(in_channels // 2, 1)
        self.kernel_size = kernel_size
        self.reduce = Conv(in_channels, hidden)
        self.merge = Conv(4 * hidden, out_channels)
        self.attention = ShuffleAttention(out_channels, groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.attention(self.merge(pyramid_max_pool(self.reduce(x), self.kernel_size)))


def _empty_map(like: Tensor, channels: int) -> Tensor:
    batch, _, height, width = like.shape
    shape = (batch, channels, height, width)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout_of(like))


def _allocate(x: Tensor, kernel_size: int = 5) -> Tensor:
    _checks.pyramid_max_pool(x, kernel_size)
    return _empty_map(x, 4 * x.shape[1])


def _forward(x: Tensor, kernel_size: int = 5) -> Tensor:
    out = _allocate(x, kernel_size)
    (x,) = dense_like(out, x)
    channels_last, radius = is_channels_last(out), kernel_size // 2
    if _native.on_gpu(x):
        _native.load("triton").pyramid_max_pool(x, out, channels_last, radius)
    else:
        _native.call_cpu("pyramid_max_pool", x, *addresses(x, out), *x.shape, channels_last, radius)
    return out


def _allocate_gradient(grad: Tensor, out: Tensor, kernel_size: int) -> Tensor:
    _checks.pyramid_max_pool(out, kernel_size)
    _checks.like("grad", grad, out)
    if out.shape[1] % 4:
        raise ValueError(f"out has {out.shape[1]} channels, which is not a multiple of 4")
    return _empty_map(out, out.shape[1] // 4)


def _backward(grad: Tensor, out: Tensor, kernel_size: int) -> Tensor:
    grad_x = _allocate_gradient(grad, out, kernel_size)
    grad, out = dense_like(grad_x, grad, out)
    settings = is_channels_last(grad_x), kernel_size // 2
    if _native.on_gpu(out):
        _native.load("triton").pyramid_max_pool_backward(grad, out, grad_x, *settings)
    else:
        pointers = addresses(grad, out, grad_x)
        _native.call_cpu("pyramid_max_pool_backward", out, *pointers, *grad_x.shape, *settings)
    return grad_x


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel_size: int) -> Tensor:
        out = below_autograd(_op, x, kernel_size)
        ctx.kernel_size = kernel_size
        ctx.save_for_backward(out)  # the next layer keeps it anyway
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _backward_op(grad, *ctx.saved_tensors, ctx.kernel_size), None


_op = register(
    "pyramid_max_pool(Tensor x, int kernel_size=5) -> Tensor",
    _forward,
    _allocate,
    lambda x, kernel_size=5: _Gradient.apply(x, kernel_size),
)
_backward_op = register(
    "_pyramid_max_pool_backward(Tensor grad, Tensor out, int kernel_size) -> Tensor",
    _backward,
    _allocate_gradient,
)
