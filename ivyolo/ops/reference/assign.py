"""Task-aligned label assignment, one image at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ivyolo.ops import _checks
from ivyolo.ops._assignment import Assignment, resolve_picks, smallest_target_side
from ivyolo.ops.anchors import anchor_points
from ivyolo.ops.reference.iou import is_valid, paired_box_iou_rotated


def _contains(boxes: Tensor, points: Tensor) -> Tensor:
    dx, dy = (points[:, :2] - boxes[:, None, :2]).unbind(-1)
    angles = boxes[:, 4:].double()
    cos, sin = angles.cos().float(), angles.sin().float()
    along, across = (dx * cos + dy * sin).abs(), (dy * cos - dx * sin).abs()
    return (along < boxes[:, 2:3] / 2) & (across < boxes[:, 3:4] / 2)


@torch.no_grad()
def pick_anchors(
    scores: Tensor,
    boxes: Tensor,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    top_k: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each target's best anchors with their IoUs and alignments, and the ignored anchors."""
    _checks.pick_anchors(scores, boxes, targets, labels, image_size, strides, top_k)
    scores, boxes, targets, labels = scores.float(), boxes.float(), targets.float(), labels.long()
    points = anchor_points(image_size, strides, boxes.device)
    ious, alignments = boxes.new_zeros((2, *labels.shape, max(len(points), top_k)))
    ignored = torch.zeros(boxes.shape[:2], dtype=torch.int32, device=boxes.device)
    for image, (image_targets, classes) in enumerate(zip(targets, labels, strict=True)):
        valid = is_valid(image_targets) & (classes < scores.shape[2])
        ignored[image] = _contains(image_targets[valid & (classes < 0)], points).any(0)
        regions = image_targets.clone()
        regions[:, 2:4].clamp_(min=smallest_target_side(strides))
        inside = _contains(regions, points) & (valid & (classes >= 0))[:, None]
        target, anchor = inside.nonzero().unbind(-1)
        iou = paired_box_iou_rotated(image_targets[target], boxes[image, anchor])
        ious[image, target, anchor] = iou
        alignment = scores[image, anchor, classes[target]].sqrt() * iou**6
        alignments[image, target, anchor] = alignment.where(alignment > 0, 0)
    anchors = alignments.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    best = alignments.gather(-1, anchors)
    return anchors.where(best > 0, -1), ious.gather(-1, anchors) * (best > 0), best, ignored


def assign_labels(
    scores: Tensor,
    boxes: Tensor,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    top_k: int = 10,
) -> Assignment:
    """See :func:`ivyolo.ops.assign_labels`."""
    anchors, ious, alignments, ignored = pick_anchors(
        scores, boxes, targets, labels, image_size, strides, top_k
    )
    return resolve_picks(anchors, ious, alignments, ignored)
