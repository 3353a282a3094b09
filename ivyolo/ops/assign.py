"""Task-aligned label assignment, with no tensor of targets by anchors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ivyolo.ops import _checks, _native
from ivyolo.ops._backend import run_box_op
from ivyolo.ops._native import addresses
from ivyolo.ops._registry import register
from ivyolo.ops._tensors import cast
from ivyolo.ops.reference.assign import Assignment, pick_anchors, settle

__all__ = ["Assignment", "assign_labels"]


def assign_labels(
    scores: Tensor,
    boxes: Tensor,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    top_k: int = 10,
) -> Assignment:
    """Choose the anchors that learn each of ``targets`` ``[B, M, 5]``, in float32.

    ``scores`` ``[B, A, classes]`` in 0..1 and ``boxes`` ``[B, A, 5]`` are the predictions at the
    cells' centres of an image of ``(height, width)``, level by level and row by row. Each stride
    is twice the last. Among the anchors inside it, a target picks the ``top_k`` (at most 32) by
    ``score^0.5 * IoU^6``; for this its sides count as at least two of the finest cells. An anchor
    picked twice serves the target with the higher IoU. A target's best anchor learns its best IoU
    as its score, and the others less, in proportion.

    Pad ``targets`` with empty boxes. A negative entry of ``labels`` ``[B, M]`` makes its box an
    ignore region, and one beyond the classes leaves it out. Nothing waits for the host.
    """
    arguments = scores, boxes, targets, labels, image_size, strides, top_k
    return settle(*run_box_op(_op, pick_anchors, *arguments))


def _allocate(*arguments: Any) -> tuple[Tensor, ...]:
    _checks.pick_anchors(*arguments)
    scores, _, _, labels, _, _, top_k = arguments
    picks = (
        torch.empty((*labels.shape, top_k), dtype=dtype, device=scores.device)
        for dtype in (torch.int64, torch.float32, torch.float32)
    )
    return *picks, torch.zeros(scores.shape[:2], dtype=torch.int32, device=scores.device)


def _pick(*arguments: Any) -> tuple[Tensor, ...]:
    results = _allocate(*arguments)
    *floats, labels, image_size, strides, top_k = arguments
    scores, boxes, targets = (cast(tensor, torch.float32).contiguous() for tensor in floats)
    labels = cast(labels, torch.int64).contiguous()
    _native.call_geometry(
        "pick_anchors",
        scores,
        *addresses(scores, boxes, targets, labels, *results),
        *(*scores.shape, labels.shape[1], top_k),
        *(*image_size, strides[0], len(strides), 2 * strides[0]),
    )
    return results


_op = register(
    "_pick_anchors(Tensor scores, Tensor boxes, Tensor targets, Tensor labels, int[] image_size,"
    " int[] strides, int top_k) -> (Tensor, Tensor, Tensor, Tensor)",
    _pick,
    _allocate,
)
