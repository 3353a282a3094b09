"""Cross fusion, and the Bi-Fusion layer around it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ivyolo.ops import _checks, _native, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._native import addresses
from ivyolo.ops._registry import below_autograd, register, register_autocast
from ivyolo.ops._tensors import as_parameter, cast, dense_like, empty_like, promoted
from ivyolo.ops.conv import Conv
from ivyolo.ops.fusion import weighted_fusion


def cross_fusion(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Tensor, Tensor]:
    """Blend each camera's map with ``top_down``, in one pass: the brackets of Eq. 5 and 4.

    With ``(v, i) = relu(weights)``, returns ``(v * visible + i * top_down) * v / ((v + i) * v +
    eps)`` and the same with the cameras exchanged. The three maps have one shape and dtype. The
    results have that dtype, and the memory format of ``visible``.
    """
    if use_kernel(visible):
        return _op(visible, infrared, top_down, weights, eps)
    return reference.cross_fusion(visible, infrared, top_down, weights, eps)


class BiFusion(nn.Module):
    """Fuse a visible and an infrared map, each ``[N, C, H, W]``, into one such map (Eq. 3 to 5).

    The first half of the result's channels comes from the visible side, the rest from the infrared.
    """

    def __init__(self, channels: int, eps: float = 1e-4) -> None:
        super().__init__()
        if channels < 2:
            raise ValueError(f"channels must be at least 2, not {channels}")
        self.weights = nn.Parameter(torch.ones(2))
        self.eps = eps
        self.top_down = Conv(channels, channels)
        self.visible = Conv(channels, channels // 2)
        self.infrared = Conv(channels, channels - channels // 2)

    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        top_down = self.top_down(weighted_fusion((visible, infrared), self.weights, self.eps))
        visible, infrared = cross_fusion(visible, infrared, top_down, self.weights, self.eps)
        return torch.cat((self.visible(visible), self.infrared(infrared)), dim=1)


def _allocate(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Tensor, Tensor]:
    _checks.cross_fusion(visible, infrared, top_down, weights, eps)
    return empty_like(visible), empty_like(visible)


def _forward(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Tensor, Tensor]:
    outs = _allocate(visible, infrared, top_down, weights, eps)
    inputs = dense_like(visible, visible, infrared, top_down)
    weights = as_parameter(weights, visible)
    if _native.on_gpu(visible):
        _native.load("triton").cross_fusion(inputs, weights, outs, eps)
    else:
        _native.call_cpu(
            "cross_fusion",
            visible,
            *(addresses(*inputs), weights.data_ptr(), addresses(*outs), visible.numel(), eps),
        )
    return outs


def _allocate_gradients(
    grads: list[Tensor], inputs: list[Tensor], weights: Tensor, eps: float
) -> tuple[list[Tensor], Tensor]:
    (grad_visible, grad_infrared), (visible, infrared, top_down) = grads, inputs
    _checks.cross_fusion(visible, infrared, top_down, weights, eps)
    _checks.like("grads[0]", grad_visible, visible)
    _checks.like("grads[1]", grad_infrared, visible)
    return [empty_like(visible) for _ in inputs], empty_like(as_parameter(weights, visible))


def _backward(
    grads: list[Tensor], inputs: list[Tensor], weights: Tensor, eps: float
) -> tuple[list[Tensor], Tensor]:
    grad_inputs, grad_weights = _allocate_gradients(grads, inputs, weights, eps)
    visible = inputs[0]
    grads, inputs = dense_like(visible, *grads), dense_like(visible, *inputs)
    weights = as_parameter(weights, visible)
    if _native.on_gpu(visible):
        _native.load("triton").cross_fusion_backward(
            grads, inputs, weights, grad_inputs, grad_weights, eps
        )
    else:
        _native.call_cpu(
            "cross_fusion_backward",
            visible,
            *(addresses(*grads), addresses(*inputs), weights.data_ptr()),
            *(addresses(*grad_inputs), grad_weights.data_ptr(), visible.numel(), eps),
        )
    return grad_inputs, grad_weights


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.eps = eps
        ctx.save_for_backward(*tensors)
        return below_autograd(_op, *tensors, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, weights = ctx.saved_tensors
        grad_inputs, grad_weights = _backward_op(grads, inputs, weights, ctx.eps)
        return None, *grad_inputs, cast(grad_weights, weights.dtype)


_op = register(
    "cross_fusion(Tensor visible, Tensor infrared, Tensor top_down, Tensor weights,"
    " float eps=1e-4) -> (Tensor, Tensor)",
    _forward,
    _allocate,
    lambda visible, infrared, top_down, weights, eps=1e-4: _Gradient.apply(
        eps, visible, infrared, top_down, weights
    ),
)
_backward_op = register(
    "_cross_fusion_backward(Tensor[] grads, Tensor[] inputs, Tensor weights, float eps)"
    " -> (Tensor[], Tensor)",
    _backward,
    _allocate_gradients,
)
register_autocast(_op, lambda *arguments: (*promoted(arguments[:3]), *arguments[3:]))
