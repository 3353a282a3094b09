"""The IoU of rotated boxes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ivyolo.ops import _checks, _native, reference
from ivyolo.ops._backend import run_box_op
from ivyolo.ops._native import addresses
from ivyolo.ops._registry import below_autograd, register
from ivyolo.ops._tensors import acc_dtype, as_parameter, cast, widened


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The IoU of each of ``boxes1`` ``[..., N, 5]`` with each of ``boxes2`` ``[..., M, 5]``.

    A box is ``(cx, cy, w, h, angle)``, the angle in radians from +x towards +y. Returns
    ``[..., N, M]`` in float32, or float64 for float64 boxes, with no gradient. Identical boxes
    give exactly 1 and disjoint ones exactly 0. A box with a side that is not positive, or a field
    that is not finite, is empty: its IoU is 0 with every box, itself included.
    """
    return run_box_op(_matrix_op, reference.box_iou_rotated, boxes1, boxes2)


def paired_box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The IoU of each box with its partner: ``[..., 5]`` twice to ``[...]``, differentiable.

    Values are those of :func:`box_iou_rotated`. The gradient is 0 where the IoU is. Where two
    edges coincide it is the mean of the two one-sided derivatives, so identical boxes have none.
    """
    return run_box_op(_paired_op, reference.paired_box_iou_rotated, boxes1, boxes2)


def _empty(boxes: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=acc_dtype(boxes), device=boxes.device)


def _allocate_matrix(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _checks.box_iou_rotated(boxes1, boxes2)
    return _empty(boxes1, (*boxes1.shape[:-1], boxes2.shape[-2]))


def _matrix(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    out = _allocate_matrix(boxes1, boxes2)
    *batch, rows, columns = out.shape
    tensors = widened(boxes1), widened(boxes2), out
    _native.call_geometry("box_iou", out, *addresses(*tensors), math.prod(batch), rows, columns)
    return out


def _allocate_paired(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _checks.paired_box_iou_rotated(boxes1, boxes2)
    return _empty(boxes1, boxes1.shape[:-1])


def _paired(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    out = _allocate_paired(boxes1, boxes2)
    tensors = widened(boxes1), widened(boxes2), out
    _native.call_geometry("paired_box_iou", out, *addresses(*tensors), out.numel())
    return out


def _allocate_gradients(grad: Tensor, boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    _checks.paired_box_iou_rotated(boxes1, boxes2)
    _checks.tensor("grad", grad, boxes1, boxes1.shape[:-1])
    return _empty(boxes1, boxes1.shape), _empty(boxes1, boxes1.shape)


def _backward(grad: Tensor, boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    grads = _allocate_gradients(grad, boxes1, boxes2)
    tensors = as_parameter(grad, boxes1), widened(boxes1), widened(boxes2), *grads
    _native.call_geometry("paired_box_iou_backward", grads[0], *addresses(*tensors), grad.numel())
    return grads


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxes1: Tensor, boxes2: Tensor) -> Tensor:
        ctx.save_for_backward(boxes1, boxes2)
        return below_autograd(_paired_op, boxes1, boxes2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        boxes1, boxes2 = ctx.saved_tensors
        grad1, grad2 = _backward_op(grad, boxes1, boxes2)
        return cast(grad1, boxes1.dtype), cast(grad2, boxes2.dtype)


_matrix_op = register(
    "box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor", _matrix, _allocate_matrix
)
_paired_op = register(
    "paired_box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor",
    _paired,
    _allocate_paired,
    _Gradient.apply,
)
_backward_op = register(
    "_paired_box_iou_rotated_backward(Tensor grad, Tensor boxes1, Tensor boxes2)"
    " -> (Tensor, Tensor)",
    _backward,
    _allocate_gradients,
)
