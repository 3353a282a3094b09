"""The losses of a predicted box against its target, both ``[..., 5]``.

A box can be written with any angle that differs by a quarter turn, with its sides swapped to match.
The target must be written with the one nearest the prediction's (``boxes.align_angles``). Gaps, the
enclosing box and the aspect term are taken in the target's axes, and the IoU is the exact one.
"""

import math

import torch
from torch import Tensor

from ivyolo import boxes, ops

_FOCALER_PERFECT_IOU = 0.95
_EPS = 1e-7


def _centre_offset(predicted: Tensor, target: Tensor) -> Tensor:
    """The predicted centre less the target's, along the target's axes: ``[..., 2]``."""
    dx, dy = (predicted[..., :2] - target[..., :2]).unbind(-1)
    return torch.stack(boxes.rotate(dx, dy, -target[..., 4]), dim=-1)


def focaler_ciou(predicted: Tensor, target: Tensor) -> Tensor:
    """Eq. 11, Focaler-CIoU (Zhang and Zhang 2024): CIoU with an IoU of 0.95 counted as perfect."""
    iou = ops.paired_box_iou_rotated(predicted, target)
    offset = _centre_offset(predicted, target)
    size = predicted[..., 2:4]
    target_size = target[..., 2:4]
    enclosing = torch.maximum(
        offset.abs() + (size + target_size) / 2, torch.maximum(size, target_size)
    )
    distance = offset.square().sum(-1) / (enclosing.square().sum(-1) + _EPS)
    diagonal_angle = torch.atan2(size[..., 0], size[..., 1] + _EPS)
    target_diagonal_angle = torch.atan2(target_size[..., 0], target_size[..., 1] + _EPS)
    aspect = ((diagonal_angle - target_diagonal_angle) * (2 / math.pi)).square()
    weight = (aspect / (1 - iou + aspect + _EPS)).detach()
    return 1 - (iou / _FOCALER_PERFECT_IOU).clamp(max=1) + distance + weight * aspect


def piou2(predicted: Tensor, target: Tensor) -> Tensor:
    """PIoU v2 (Liu et al. 2024).

    Its focusing weight is detached, since its gradient would push distant boxes further away.
    """
    iou = ops.paired_box_iou_rotated(predicted, target)
    offset = _centre_offset(predicted, target)
    growth = (predicted - target)[..., 2:4] / 2
    gaps = ((offset - growth).abs() + (offset + growth).abs()) / (target[..., 2:4] + _EPS)
    penalty = gaps.sum(-1) / 4
    focus = 1.3 * torch.exp(-penalty.detach())
    return 3 * focus * torch.exp(-focus.square()) * (2 - iou - torch.exp(-penalty.square()))


def probiou(predicted: Tensor, target: Tensor) -> Tensor:
    """One less ProbIoU (Murrugarra-Llerena et al. 2021), which treats boxes as Gaussians."""
    return 1 - boxes.probiou(predicted, target)


BOX_LOSSES = {"focaler-ciou": focaler_ciou, "piou2": piou2, "probiou": probiou}
