"""The IoU of rotated boxes. kernels/geometry/iou.h explains the method."""

from typing import Any

import torch
from torch import Tensor

from ivyolo.ops import _checks, reference
from ivyolo.ops._backend import choose_box_op
from ivyolo.ops._kernels import box_kernels
from ivyolo.ops._registry import NO_SECOND_DERIVATIVE, Gradient, register
from ivyolo.ops._tensors import acc_dtype, as_parameter, widened


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The IoU of each of ``boxes1`` ``[..., N, 5]`` with each of ``boxes2`` ``[..., M, 5]``.

    A box is ``(cx, cy, w, h, angle)``, the angle in radians from +x towards +y. Returns
    ``[..., N, M]`` in float32, or float64 for float64 boxes, with no gradient. Identical boxes
    give exactly 1 and disjoint ones exactly 0. A box with a side that is not positive, or a field
    that is not finite, is empty: its IoU is 0 with every box, itself included.
    """
    return choose_box_op(boxes1, _matrix_op, reference.box_iou_rotated)(boxes1, boxes2)


def paired_box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The IoU of each box with its partner: ``[..., 5]`` twice to ``[...]``, differentiable.

    Values are those of :func:`box_iou_rotated`. The gradient is 0 where the IoU is. Where two
    edges coincide it is the mean of the two one-sided derivatives, so identical boxes have none.
    """
    return choose_box_op(boxes1, _paired_op, reference.paired_box_iou_rotated)(boxes1, boxes2)


def _empty(boxes: Tensor, shape: tuple[int, ...]) -> Tensor:
    # By keyword, torch does not first try the shape as one integer, which takes 0.3 microseconds.
    return torch.empty(size=shape, dtype=acc_dtype(boxes), device=boxes.device)


def _allocate_matrix(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return _empty(boxes1, _checks.box_iou_rotated(boxes1, boxes2))


def _matrix(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    out = _allocate_matrix(boxes1, boxes2)
    box_kernels(out).box_iou(boxes1=widened(boxes1), boxes2=widened(boxes2), out=out)
    return out


def _allocate_paired(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return _empty(boxes1, _checks.paired_box_iou_rotated(boxes1, boxes2))


def _paired(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    out = _allocate_paired(boxes1, boxes2)
    box_kernels(out).paired_box_iou(boxes1=widened(boxes1), boxes2=widened(boxes2), out=out)
    return out


def _allocate_gradients(grad: Tensor, boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    _checks.tensor("grad", grad, boxes1, _checks.paired_box_iou_rotated(boxes1, boxes2))
    return _empty(boxes1, boxes1.shape), _empty(boxes1, boxes1.shape)


def _backward(grad: Tensor, boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    grad1, grad2 = _allocate_gradients(grad, boxes1, boxes2)
    box_kernels(grad).paired_box_iou_backward(
        grad=as_parameter(grad, boxes1),
        boxes1=widened(boxes1),
        boxes2=widened(boxes2),
        grad1=grad1,
        grad2=grad2,
    )
    return grad1, grad2


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    boxes1, boxes2 = ctx.saved_tensors
    return _backward_op(grad, boxes1, boxes2)


_matrix_op = register(
    "box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor", kernel=_matrix, fake=_allocate_matrix
)
_paired_op = register(
    "paired_box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor",
    kernel=_paired,
    fake=_allocate_paired,
    gradient=Gradient(_save, _gradients, reference.paired_box_iou_rotated),
)
_backward_op = register(
    "_paired_box_iou_rotated_backward(Tensor grad, Tensor boxes1, Tensor boxes2)"
    " -> (Tensor, Tensor)",
    kernel=_backward,
    fake=_allocate_gradients,
    gradient=NO_SECOND_DERIVATIVE,
)
