"""Task-aligned label assignment."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivyolo.ops import _checks
from ivyolo.ops.anchors import anchor_points
from ivyolo.ops.reference.iou import is_valid, paired_box_iou_rotated


class Assignment(NamedTuple):
    anchors: Tensor  # [B, M, top_k] int64: the anchors that serve each target, and -1 for none
    target_scores: Tensor  # [B, M, top_k] float32: the score that each should learn, and 0 for none
    ignored: Tensor  # [B, A] bool: the anchors in an ignore region that serve no target


def settle(anchors: Tensor, ious: Tensor, alignments: Tensor, ignored: Tensor) -> Assignment:
    """Give each picked anchor to the target that it fits best, and scale each target's scores."""
    # A positive float's bits rise with it. The low half favours the earlier target.
    earlier = torch.arange(anchors.shape[1], 0, -1, device=anchors.device)[:, None]
    claims = torch.where(anchors >= 0, ious.view(torch.int32).long() * 2**32 + earlier, 0).flatten(
        1
    )
    places = anchors.clamp(min=0).flatten(1)
    best = torch.zeros_like(ignored, dtype=torch.int64).scatter_reduce_(1, places, claims, "amax")
    won = (best.gather(1, places) == claims).view_as(anchors) & (anchors >= 0)

    ious, alignments = ious * won, alignments * won
    target_scores = alignments / alignments.amax(-1, keepdim=True) * ious.amax(-1, keepdim=True)
    return Assignment(
        anchors.where(won, -1), target_scores.where(won, 0), (ignored != 0) & (best == 0)
    )


def _contains(boxes: Tensor, points: Tensor) -> Tensor:
    dx, dy = (points[:, :2] - boxes[:, None, :2]).unbind(-1)
    cos, sin = (turn(boxes[:, 4:].double()).float() for turn in (torch.cos, torch.sin))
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
    for image, (own, classes) in enumerate(zip(targets, labels, strict=True)):
        valid = is_valid(own) & (classes < scores.shape[2])
        ignored[image] = _contains(own[valid & (classes < 0)], points).any(0)
        regions = torch.cat((own[:, :2], own[:, 2:4].clamp(min=2 * strides[0]), own[:, 4:]), dim=1)
        inside = _contains(regions, points) & (valid & (classes >= 0))[:, None]
        target, anchor = inside.nonzero().unbind(-1)
        iou = paired_box_iou_rotated(own[target], boxes[image, anchor])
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
    return settle(*pick_anchors(scores, boxes, targets, labels, image_size, strides, top_k))
