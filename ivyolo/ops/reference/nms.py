"""Greedy NMS, one kept box at a time."""

import math

import torch
from torch import Tensor

from ivyolo.ops import _checks
from ivyolo.ops._tensors import widened
from ivyolo.ops.reference.iou import box_iou_rotated


def rank(scores: Tensor) -> Tensor:
    """Indices by falling score along the last axis, stable, with NaN as minus infinity."""
    ordered = scores.detach().nan_to_num(-math.inf, math.inf, -math.inf)
    return ordered.argsort(dim=-1, descending=True, stable=True)


def _greedy(
    boxes: Tensor, waiting: Tensor, threshold: float, labels: Tensor | None, limit: int
) -> Tensor:
    kept: list[int] = []
    while len(waiting) and len(kept) < limit:
        best, waiting = waiting[:1], waiting[1:]
        kept.append(int(best))
        beaten = box_iou_rotated(boxes[best], boxes[waiting])[0] > threshold
        if labels is not None:
            beaten &= labels[waiting] == labels[best]
        waiting = waiting[~beaten]
    return waiting.new_tensor(kept)


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    _checks.nms_rotated(boxes, scores, iou_threshold, labels)
    return _greedy(boxes, rank(scores), iou_threshold, labels, len(boxes))


def nms_rotated_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    *,
    score_threshold: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    _checks.nms_rotated_padded(
        boxes, scores, iou_threshold, labels, score_threshold, max_detections
    )
    indices = torch.full((len(boxes), max_detections), -1, device=boxes.device)
    for image, own_scores in enumerate(widened(scores)):
        waiting = rank(own_scores)[: int((own_scores > score_threshold).sum())]
        own_labels = None if labels is None else labels[image]
        kept = _greedy(boxes[image], waiting, iou_threshold, own_labels, max_detections)
        indices[image, : len(kept)] = kept
    return indices, (indices >= 0).sum(1)
