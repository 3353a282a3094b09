"""The pyramid max-pool, and the Shuffle-SPP layer around it.

Spatial pyramid pooling is from He et al. (2015). Chaining one small window is YOLOv5's SPPF.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.ops import _checks, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._kernels import layer_kernels
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, Gradient, register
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

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}"


def _empty_map(like: Tensor, channels: int) -> Tensor:
    batch, _, height, width = like.shape
    shape = (batch, channels, height, width)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout_of(like))


def _allocate(x: Tensor, kernel_size: int = 5) -> Tensor:
    _checks.pyramid_max_pool(x, kernel_size)
    return _empty_map(x, 4 * x.shape[1])


def _forward(x: Tensor, kernel_size: int = 5) -> Tensor:
    out = _allocate(x, kernel_size)
    layer_kernels(x).pyramid_max_pool(
        x=dense_like(x, out), out=out, channels_last=is_channels_last(out), radius=kernel_size // 2
    )
    return out


def _allocate_gradient(grad: Tensor, out: Tensor, kernel_size: int) -> Tensor:
    _checks.pyramid_max_pool(out, kernel_size)
    _checks.like("grad", grad, out)
    if out.shape[1] % 4:
        raise ValueError(f"out has {out.shape[1]} channels, which is not a multiple of 4")
    return _empty_map(out, out.shape[1] // 4)


def _backward(grad: Tensor, out: Tensor, kernel_size: int) -> Tensor:
    grad_x = _allocate_gradient(grad, out, kernel_size)
    layer_kernels(out).pyramid_max_pool_backward(
        grad=dense_like(grad, grad_x),
        out=dense_like(out, grad_x),
        grad_x=grad_x,
        channels_last=is_channels_last(grad_x),
        radius=kernel_size // 2,
    )
    return grad_x


def _save(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    _, ctx.kernel_size = inputs
    ctx.save_for_backward(output)  # it begins with x, and the next layer keeps it anyway


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (out,) = ctx.saved_tensors
    return _backward_op(grad, out, ctx.kernel_size), None


_op = register(
    "pyramid_max_pool(Tensor x, int kernel_size=5) -> Tensor",
    kernel=_forward,
    fake=_allocate,
    gradient=Gradient(_save, _gradients, reference.pyramid_max_pool),
)
_backward_op = register(
    "_pyramid_max_pool_backward(Tensor grad, Tensor out, int kernel_size) -> Tensor",
    kernel=_backward,
    fake=_allocate_gradient,
    gradient=NO_SECOND_DERIVATIVE,
)
