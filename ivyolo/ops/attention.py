"""Shuffle attention, from SA-Net (Zhang and Yang, 2021). Equations are the IV-YOLO paper's."""

from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.ops import _checks, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._kernels import layer_kernels
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, Gradient, register
from ivyolo.ops._tensors import acc_dtype, as_parameter, dense_like, empty_like, is_channels_last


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
        self.channels = channels
        self.groups = groups
        self.eps = eps
        self.channel_weight = nn.Parameter(torch.zeros(width))
        self.channel_bias = nn.Parameter(torch.ones(width))
        self.spatial_weight = nn.Parameter(torch.zeros(width))
        self.spatial_bias = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return shuffle_attention(
            x,
            channel_weight=self.channel_weight,
            channel_bias=self.channel_bias,
            spatial_weight=self.spatial_weight,
            spatial_bias=self.spatial_bias,
            groups=self.groups,
            eps=self.eps,
        )

    def extra_repr(self) -> str:
        return f"{self.channels}, groups={self.groups}, eps={self.eps}"


def _allocate(
    x: Tensor,
    channel_weight: Tensor,
    channel_bias: Tensor,
    spatial_weight: Tensor,
    spatial_bias: Tensor,
    groups: int,
    eps: float = 1e-5,
) -> Tensor:
    parameters = [channel_weight, channel_bias, spatial_weight, spatial_bias]
    _checks.shuffle_attention(x, parameters, groups, eps)
    return empty_like(x)


def _forward(
    x: Tensor,
    channel_weight: Tensor,
    channel_bias: Tensor,
    spatial_weight: Tensor,
    spatial_bias: Tensor,
    groups: int,
    eps: float = 1e-5,
) -> Tensor:
    out = _allocate(x, channel_weight, channel_bias, spatial_weight, spatial_bias, groups, eps)
    parameters = [channel_weight, channel_bias, spatial_weight, spatial_bias]
    layer_kernels(x).shuffle_attention(
        x=dense_like(x, out),
        parameters=[as_parameter(parameter, x) for parameter in parameters],
        out=out,
        channels_last=is_channels_last(out),
        eps=eps,
    )
    return out


def _allocate_gradients(
    grad: Tensor, x: Tensor, parameters: list[Tensor], groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of ``x``, and each plane's term in those of its weight and its bias."""
    if len(parameters) != 4:
        raise ValueError(f"parameters must hold 4 tensors, not {len(parameters)}")
    _checks.shuffle_attention(x, parameters, groups, eps)
    _checks.like("grad", grad, x)
    plane_grads = torch.empty((x.shape[0], x.shape[1], 2), dtype=acc_dtype(x), device=x.device)
    return empty_like(x), plane_grads


def _backward(
    grad: Tensor, x: Tensor, parameters: list[Tensor], groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    grad_x, plane_grads = _allocate_gradients(grad, x, parameters, groups, eps)
    if x.numel() == 0:
        return grad_x, plane_grads.zero_()
    layer_kernels(x).shuffle_attention_backward(
        grad=dense_like(grad, grad_x),
        x=dense_like(x, grad_x),
        parameters=[as_parameter(parameter, x) for parameter in parameters],
        grad_x=grad_x,
        plane_grads=plane_grads,
        channels_last=is_channels_last(grad_x),
        eps=eps,
    )
    return grad_x, plane_grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.groups, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, *parameters = ctx.saved_tensors
    grad_x, plane_grads = _backward_op(grad, x, parameters, ctx.groups, ctx.eps)
    # The images and the groups share the parameters. What remains is [gate, index, weight or bias].
    totals = plane_grads.view(x.shape[0] * ctx.groups, 2, len(parameters[0]), 2).sum(0)
    grad_parameters = totals.transpose(1, 2).flatten(0, 1).unbind()
    return grad_x, *grad_parameters, None, None


_op = register(
    "shuffle_attention(Tensor x, Tensor channel_weight, Tensor channel_bias, Tensor spatial_weight,"
    " Tensor spatial_bias, int groups, float eps=1e-5) -> Tensor",
    kernel=_forward,
    fake=_allocate,
    gradient=Gradient(_save, _gradients, reference.shuffle_attention),
)
_backward_op = register(
    "_shuffle_attention_backward(Tensor grad, Tensor x, Tensor[] parameters, int groups, float eps)"
    " -> (Tensor, Tensor)",
    kernel=_backward,
    fake=_allocate_gradients,
    gradient=NO_SECOND_DERIVATIVE,
)
