"""Fast normalised fusion of two to four maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ivyolo.ops import _checks, _native, reference
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._native import addresses
from ivyolo.ops._registry import below_autograd, register, register_autocast
from ivyolo.ops._tensors import as_parameter, cast, dense_like, empty_like, promoted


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


def _allocate(inputs: list[Tensor], weights: Tensor, eps: float = 1e-4) -> Tensor:
    _checks.weighted_fusion(inputs, weights, eps)
    return empty_like(inputs[0])


def _forward(inputs: list[Tensor], weights: Tensor, eps: float = 1e-4) -> Tensor:
    out = _allocate(inputs, weights, eps)
    inputs, weights = dense_like(out, *inputs), as_parameter(weights, out)
    if _native.on_gpu(out):
        _native.load("triton").weighted_fusion(inputs, weights, out, eps)
    else:
        _native.call_cpu(
            "weighted_fusion", out, addresses(*inputs), *addresses(weights, out), out.numel(), eps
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
    grad, *inputs = dense_like(inputs[0], grad, *inputs)
    weights = as_parameter(weights, grad)
    if _native.on_gpu(grad):
        _native.load("triton").weighted_fusion_backward(
            grad, inputs, weights, grad_inputs, grad_weights, eps
        )
    else:
        _native.call_cpu(
            "weighted_fusion_backward",
            grad,
            *(grad.data_ptr(), addresses(*inputs), weights.data_ptr()),
            *(addresses(*grad_inputs), grad_weights.data_ptr(), grad.numel(), eps),
        )
    return grad_inputs, grad_weights


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, weights: Tensor, *inputs: Tensor) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(weights, *inputs)
        return below_autograd(_op, inputs, weights, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, *inputs = ctx.saved_tensors
        grad_inputs, grad_weights = _backward_op(grad, inputs, weights, ctx.eps)
        return None, cast(grad_weights, weights.dtype), *grad_inputs


_op = register(
    "weighted_fusion(Tensor[] inputs, Tensor weights, float eps=1e-4) -> Tensor",
    _forward,
    _allocate,
    lambda inputs, weights, eps=1e-4: _Gradient.apply(eps, weights, *inputs),
)
_backward_op = register(
    "_weighted_fusion_backward(Tensor grad, Tensor[] inputs, Tensor weights, float eps)"
    " -> (Tensor[], Tensor)",
    _backward,
    _allocate_gradients,
)
register_autocast(_op, lambda inputs, *rest: (promoted(inputs), *rest))
