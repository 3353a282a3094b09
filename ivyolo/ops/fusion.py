"""Fast normalised fusion of two to four maps, from EfficientDet (Tan, Pang and Le, 2020)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.ops import _checks, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._kernels import layer_kernels
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, Gradient, register, register_autocast
from ivyolo.ops._tensors import as_parameter, dense_like, empty_like, promoted


def weighted_fusion(inputs: Sequence[Tensor], weights: Tensor, eps: float = 1e-4) -> Tensor:
    """Blend ``inputs`` by ``relu(weights) / (sum(relu(weights)) + eps)``, in one pass (Eq. 2).

    Takes 2 to 4 tensors of one shape and dtype, and a weight for each in the same order. The
    result has that dtype, and the memory format of the first input.
    """
    if len(inputs) and use_kernel(inputs[0]):
        return _op(list(inputs), weights, eps)
    return reference.weighted_fusion(inputs, weights, eps)


class WeightedFusion(nn.Module):
    """:func:`weighted_fusion` of ``count`` maps, with learned weights that start at 1."""

    def __init__(self, count: int, eps: float = 1e-4) -> None:
        super().__init__()
        if not 2 <= count <= 4:
            raise ValueError(f"count must be from 2 to 4, not {count}")
        self.weights = nn.Parameter(torch.ones(count))
        self.eps = eps

    def forward(self, inputs: Sequence[Tensor] | Tensor, *more: Tensor) -> Tensor:
        """Takes the maps as one sequence, or one by one."""
        maps = [inputs, *more] if isinstance(inputs, Tensor) else [*inputs, *more]
        return weighted_fusion(maps, self.weights, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weights)}, eps={self.eps}"


def _allocate(inputs: list[Tensor], weights: Tensor, eps: float = 1e-4) -> Tensor:
    _checks.weighted_fusion(inputs, weights, eps)
    return empty_like(inputs[0])


def _forward(inputs: list[Tensor], weights: Tensor, eps: float = 1e-4) -> Tensor:
    out = _allocate(inputs, weights, eps)
    layer_kernels(out).weighted_fusion(
        inputs=[dense_like(x, out) for x in inputs],
        weights=as_parameter(weights, out),
        out=out,
        eps=eps,
    )
    return out


def _allocate_gradients(
    grad: Tensor, inputs: list[Tensor], weights: Tensor, eps: float
) -> tuple[list[Tensor], Tensor]:
    _checks.weighted_fusion(inputs, weights, eps)
    _checks.like("grad", grad, inputs[0])
    return [empty_like(inputs[0]) for _ in inputs], empty_like(as_parameter(weights, grad))


def _backward(
    grad: Tensor, inputs: list[Tensor], weights: Tensor, eps: float
) -> tuple[list[Tensor], Tensor]:
    grad_inputs, grad_weights = _allocate_gradients(grad, inputs, weights, eps)
    layer_kernels(grad).weighted_fusion_backward(
        grad=dense_like(grad, inputs[0]),
        inputs=[dense_like(x, inputs[0]) for x in inputs],
        weights=as_parameter(weights, grad),
        grad_inputs=grad_inputs,
        grad_weights=grad_weights,
        eps=eps,
    )
    return grad_inputs, grad_weights


def _save(ctx: Any, inputs: tuple[list[Tensor], Tensor, float], output: Tensor) -> None:
    maps, weights, ctx.eps = inputs
    ctx.save_for_backward(weights, *maps)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    weights, *maps = ctx.saved_tensors
    grad_maps, grad_weights = _backward_op(grad, maps, weights, ctx.eps)
    # torch 2.11 leaves out an eps that has its default, and then takes no entry for it.
    return (grad_maps, grad_weights, None)[: len(ctx.needs_input_grad)]


def _autocast(inputs: list[Tensor], weights: Tensor, eps: float = 1e-4) -> tuple[Any, ...]:
    return promoted(inputs), weights, eps


_op = register(
    "weighted_fusion(Tensor[] inputs, Tensor weights, float eps=1e-4) -> Tensor",
    kernel=_forward,
    fake=_allocate,
    gradient=Gradient(_save, _gradients, reference.weighted_fusion),
)
_backward_op = register(
    "_weighted_fusion_backward(Tensor grad, Tensor[] inputs, Tensor weights, float eps)"
    " -> (Tensor[], Tensor)",
    kernel=_backward,
    fake=_allocate_gradients,
    gradient=NO_SECOND_DERIVATIVE,
)
register_autocast(_op, _autocast)
