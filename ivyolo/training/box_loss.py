"""The losses of a predicted box against its target, both ``[..., 5]``.

The target must already be spelt with the angle nearest the prediction's. Gaps, the enclosing box
and the aspect term are taken in the target's axes, and the IoU is the exact one.
"""

import math

import torch
from torch import Tensor

from ivyolo import boxes, ops

_FOCALER_TOP = 0.95
_EPS = 1e-7


def _in_target_axes(predicted: Tensor, target: Tensor) -> Tensor:
    """The offset of the predicted centre, ``[..., 2]``."""
    dx, dy = (predicted[..., :2] - target[..., :2]).unbind(-1)
    return torch.stack(boxes.rotate(dx, dy, -target[..., 4]), dim=-1)


def focaler_ciou(predicted: Tensor, target: Tensor) -> Tensor:
    """Eq. 11: the CIoU loss, with an IoU of 0.95 counting as perfect."""
    iou = ops.paired_box_iou_rotated(predicted, target)
    offset, size, true_size = (
        _in_target_axes(predicted, target),
        predicted[..., 2:4],
        target[..., 2:4],
    )
    enclosing = torch.maximum(offset.abs() + (size + true_size) / 2, torch.maximum(size, true_size))
    distance = offset.square().sum(-1) / (enclosing.square().sum(-1) + _EPS)
    slants = [torch.atan2(sides[..., 0], sides[..., 1] + _EPS) for sides in (size, true_size)]
    aspect = ((slants[0] - slants[1]) * (2 / math.pi)).square()
    weight = (aspect / (1 - iou + aspect + _EPS)).detach()
    return 1 - (iou / _FOCALER_TOP).clamp(max=1) + distance + weight * aspect


def piou2(predicted: Tensor, target: Tensor) -> Tensor:
    """PIoU v2. Its weight is held constant, since otherwise it pushes distant boxes further off."""
    iou = ops.paired_box_iou_rotated(predicted, target)
    offset, growth = _in_target_axes(predicted, target), (predicted - target)[..., 2:4] / 2
    gaps = ((offset - growth).abs() + (offset + growth).abs()) / (target[..., 2:4] + _EPS)
    penalty = gaps.sum(-1) / 4
    focus = 1.3 * torch.exp(-penalty.detach())
    return 3 * focus * torch.exp(-focus.square()) * (2 - iou - torch.exp(-penalty.square()))


def probiou(predicted: Tensor, target: Tensor) -> Tensor:
    return 1 - boxes.probiou(predicted, target)


BOX_LOSSES = {"focaler-ciou": focaler_ciou, "piou2": piou2, "probiou": probiou}
