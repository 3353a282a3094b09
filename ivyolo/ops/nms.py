"""Non-maximum suppression of rotated boxes."""

import torch
from torch import Tensor

from ivyolo.ops import _checks, reference
from ivyolo.ops._backend import choose_box_op
from ivyolo.ops._kernels import box_kernels
from ivyolo.ops._registry import register
from ivyolo.ops._tensors import as_labels, widened


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    """Greedy NMS of ``boxes`` ``[N, 5]``. Returns the kept boxes' indices, best first, as int64.

    A box is dropped if a better kept one, of the same integer label where ``labels`` are given,
    overlaps it by an IoU strictly above the threshold. Among equal scores the lower index is the
    better, and a NaN score counts as minus infinity. An empty box (see :func:`box_iou_rotated`)
    overlaps nothing, so it is kept.
    """
    return choose_box_op(boxes, _op, reference.nms_rotated)(boxes, scores, iou_threshold, labels)


def nms_rotated_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    *,
    score_threshold: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    """:func:`nms_rotated` for each image of ``boxes`` ``[B, N, 5]``, with results of fixed size.

    Only boxes that score strictly above ``score_threshold`` take part. Returns the best kept
    indices ``[B, max_detections]``, padded with -1, and their counts ``[B]``. On a GPU nothing
    waits for the host, so the call can be captured in a CUDA graph.
    """
    return choose_box_op(boxes, _padded_op, reference.nms_rotated_padded)(
        boxes,
        scores,
        iou_threshold,
        labels,
        score_threshold=score_threshold,
        max_detections=max_detections,
    )


def _fake(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    _checks.nms_rotated(boxes, scores, iou_threshold, labels)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _single(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    _checks.nms_rotated(boxes, scores, iou_threshold, labels)
    kept = torch.empty_like(scores, dtype=torch.int64, memory_format=torch.contiguous_format)
    count = box_kernels(boxes).nms(
        boxes=widened(boxes),
        scores=widened(scores),
        labels=None if labels is None else as_labels(labels),
        kept=kept,
        iou_threshold=iou_threshold,
    )
    return kept.resize_(count)


def _allocate_padded(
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
    kept = torch.empty((boxes.shape[0], max_detections), dtype=torch.int64, device=boxes.device)
    counts = torch.empty(boxes.shape[0], dtype=torch.int64, device=boxes.device)
    return kept, counts


def _padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    *,
    score_threshold: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    kept, counts = _allocate_padded(
        boxes,
        scores,
        iou_threshold,
        labels,
        score_threshold=score_threshold,
        max_detections=max_detections,
    )
    box_kernels(boxes).nms_padded(
        boxes=widened(boxes),
        scores=widened(scores),
        labels=None if labels is None else as_labels(labels),
        kept=kept,
        counts=counts,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
    )
    return kept, counts


_op = register(
    "nms_rotated(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None) -> Tensor",
    kernel=_single,
    fake=_fake,
)
_padded_op = register(
    "nms_rotated_padded(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None, *,"
    " float score_threshold, int max_detections) -> (Tensor, Tensor)",
    kernel=_padded,
    fake=_allocate_padded,
)
