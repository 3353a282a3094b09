"""Task-aligned label assignment (TOOD; Feng et al., 2021), with no targets x anchors tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ivyolo.ops import _checks, reference
from ivyolo.ops._assignment import Assignment, resolve_picks, smallest_target_side
from ivyolo.ops._backend import choose_box_op
from ivyolo.ops._kernels import box_kernels
from ivyolo.ops._registry import register
from ivyolo.ops._tensors import as_labels, cast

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
    their alignment, ``score^0.5 * IoU^6``. A side shorter than twice the finest stride counts as
    that long here, so that a tiny target has anchors too. An anchor picked twice serves the target
    with the higher IoU. The target score of an anchor is its alignment, scaled so that the
    target's highest score equals its highest IoU.

    Pad ``targets`` with empty boxes. A negative entry of ``labels`` ``[B, M]`` makes its box an
    ignore region, and one beyond the classes leaves it out. Nothing waits for the host.
    """
    pick = choose_box_op(scores, _op, reference.assign.pick_anchors)
    anchors, ious, alignments, ignored = pick(
        scores, boxes, targets, labels, image_size, strides, top_k
    )
    return resolve_picks(anchors, ious, alignments, ignored)


def _allocate(
    scores: Tensor,
    boxes: Tensor,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    top_k: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _checks.pick_anchors(scores, boxes, targets, labels, image_size, strides, top_k)
    anchors = torch.empty((*labels.shape, top_k), dtype=torch.int64, device=scores.device)
    ious = torch.empty_like(anchors, dtype=torch.float32)
    alignments = torch.empty_like(anchors, dtype=torch.float32)
    ignored = torch.zeros(scores.shape[:2], dtype=torch.int32, device=scores.device)
    return anchors, ious, alignments, ignored


def _pick(
    scores: Tensor,
    boxes: Tensor,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    top_k: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    anchors, ious, alignments, ignored = _allocate(
        scores, boxes, targets, labels, image_size, strides, top_k
    )
    box_kernels(scores).pick_anchors(
        scores=cast(scores, torch.float32).contiguous(),
        boxes=cast(boxes, torch.float32).contiguous(),
        targets=cast(targets, torch.float32).contiguous(),
        labels=as_labels(labels),
        anchors=anchors,
        ious=ious,
        alignments=alignments,
        ignored=ignored,
        height=image_size[0],
        width=image_size[1],
        first_stride=strides[0],
        levels=len(strides),
        min_side=smallest_target_side(strides),
    )
    return anchors, ious, alignments, ignored


_op = register(
    "_pick_anchors(Tensor scores, Tensor boxes, Tensor targets, Tensor labels, int[] image_size,"
    " int[] strides, int top_k) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_pick,
    fake=_allocate,
)
