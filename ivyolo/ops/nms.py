"""Non-maximum suppression of rotated boxes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ivyolo.ops import _checks, _native, reference
from ivyolo.ops._backend import run_box_op
from ivyolo.ops._native import DTYPE_CODES, addresses
from ivyolo.ops._registry import register
from ivyolo.ops._tensors import cast, widened


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    """Greedy NMS of ``boxes`` ``[N, 5]``. Returns the kept boxes' indices, best first, as int64.

    A box is dropped if a better kept one, of the same integer label where ``labels`` are given,
    overlaps it by an IoU strictly above the threshold. Among equal scores the lower index is the
    better, and a NaN score counts as minus infinity. An empty box (see :func:`box_iou_rotated`)
    overlaps nothing, so it is kept.
    """
    return run_box_op(_op, reference.nms_rotated, boxes, scores, iou_threshold, labels)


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
    limits: dict[str, Any] = {"score_threshold": score_threshold, "max_detections": max_detections}
    return run_box_op(
        functools.partial(_padded_op, **limits),
        functools.partial(reference.nms_rotated_padded, **limits),
        *(boxes, scores, iou_threshold, labels),
    )


def _run(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    thresholds: tuple[float, float],
    kept: Tensor,
    counts: Tensor,
) -> None:
    """Fill ``kept`` and ``counts``. A score threshold of NaN lets every box take part."""
    iou_threshold, score_threshold = thresholds
    boxes, scores = widened(boxes), widened(scores)
    if labels is not None:
        labels = cast(labels, torch.int64).contiguous()
    label_address = 0 if labels is None else labels.data_ptr()
    batch, count = counts.numel(), scores.shape[-1]
    results = *addresses(kept, counts), batch, count, kept.shape[-1]
    if not _native.on_gpu(boxes):
        inputs = boxes.data_ptr(), DTYPE_CODES[scores.dtype], scores.data_ptr(), label_address
        _native.call_cpu("nms", boxes, *inputs, *results, *thresholds)
        return
    ordered = scores.nan_to_num(-math.inf, math.inf, -math.inf)
    order = ordered.argsort(dim=-1, descending=True, stable=True).contiguous()
    candidates = None if math.isnan(score_threshold) else (scores > score_threshold).sum(-1)
    size = _native.load("cuda").nms_workspace_bytes(DTYPE_CODES[boxes.dtype], batch, count)
    workspace = torch.empty(size, dtype=torch.uint8, device=boxes.device)
    _native.call_cuda(
        "nms",
        boxes,
        *addresses(boxes, order),
        *(0 if candidates is None else candidates.data_ptr(), label_address, workspace.data_ptr()),
        *(*results, iou_threshold),
    )


def _indices(boxes: Tensor, *shape: int | torch.SymInt) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device=boxes.device)


def _fake(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    _checks.nms_rotated(boxes, scores, iou_threshold, labels)
    return _indices(boxes, torch.library.get_ctx().new_dynamic_size())


def _plain(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    _checks.nms_rotated(boxes, scores, iou_threshold, labels)
    kept, count = _indices(boxes, boxes.shape[0]), _indices(boxes)
    _run(boxes, scores, labels, (iou_threshold, math.nan), kept, count)
    return kept.resize_(int(count))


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
    return _indices(boxes, boxes.shape[0], max_detections), _indices(boxes, boxes.shape[0])


def _padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    *,
    score_threshold: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    results = _allocate_padded(
        *(boxes, scores, iou_threshold, labels),
        score_threshold=score_threshold,
        max_detections=max_detections,
    )
    _run(boxes, scores, labels, (iou_threshold, score_threshold), *results)
    return results


_op = register(
    "nms_rotated(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None) -> Tensor",
    _plain,
    _fake,
)
_padded_op = register(
    "nms_rotated_padded(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None, *,"
    " float score_threshold, int max_detections) -> (Tensor, Tensor)",
    _padded,
    _allocate_padded,
)
