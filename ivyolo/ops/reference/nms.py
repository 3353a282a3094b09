"""Greedy NMS in rounds, as a loop that ``torch.export`` and ONNX can hold.

A round takes the best boxes that are still undecided. Each of them that no better one suppresses
is certain to be kept, so it is kept, and the boxes that it suppresses are dropped. The result is
that of taking the boxes one by one, and the memory grows only with their number.
"""

import math

import torch
from torch import Tensor

from ivyolo.ops import _checks
from ivyolo.ops._tensors import widened
from ivyolo.ops.reference.iou import masked_iou_matrix

_BOXES_PER_ROUND = 64


def _best_first(scores: Tensor) -> Tensor:
    """The indices of ``scores`` ``[B, N]`` by falling score, and among equals by rising index.

    ONNX export has no stable sort, so a second sort puts each run of equal scores in order.
    """
    ordered, indices = torch.where(scores == scores, scores, -math.inf).sort(descending=True)
    previous = torch.cat((ordered[:, :1], ordered[:, :-1]), dim=1)
    run = (ordered != previous).long().cumsum(1)
    return indices.gather(1, (run * scores.shape[1] + indices).sort().indices)


def _padded(values: Tensor, fill: float) -> Tensor:
    """``[B, N, ...]`` with a round's worth of entries more, so that every round is full."""
    padding = values.new_full((values.shape[0], _BOXES_PER_ROUND, *values.shape[2:]), fill)
    return torch.cat((values, padding), dim=1)


def _greedy(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    takes_part: Tensor,
    iou_threshold: float,
    limit: int | None,
) -> tuple[Tensor, Tensor]:
    """Each image's indices, best first, and whether each is kept.

    With a ``limit``, only that many of the first kept ones are sure to be found.
    """
    order = _best_first(_padded(widened(scores.detach()), -math.inf))
    boxes = _padded(widened(boxes.detach()), 0).gather(1, order[..., None].expand(-1, -1, 5))
    if labels is not None:
        labels = _padded(labels.long(), 0).gather(1, order)
    ranks = torch.arange(order.shape[1], device=order.device)

    def unfinished(undecided: Tensor, kept: Tensor) -> Tensor:
        if limit is not None:
            undecided = undecided & (kept.long().cumsum(1) < limit)
        return undecided.long().sum() > 0

    def decide_some(undecided: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        best = torch.where(undecided, -ranks, -order.shape[1] - ranks).topk(_BOXES_PER_ROUND)[1]
        is_open = undecided.gather(1, best)  # false in the places that only fill up the round
        rivals = is_open[:, :, None] & undecided[:, None] & (best[:, :, None] < ranks)
        if labels is not None:
            rivals = rivals & (labels.gather(1, best)[:, :, None] == labels[:, None])
        best_boxes = boxes.gather(1, best[..., None].expand(-1, -1, 5))
        suppresses = (masked_iou_matrix(best_boxes, boxes, rivals) > iou_threshold).float()
        wins = (is_open & (suppresses.amax(1).gather(1, best) == 0)).float()
        dropped = (suppresses * wins[:, :, None]).amax(1) > 0
        newly_kept = wins.new_zeros(kept.shape).scatter(1, best, wins) > 0
        return undecided & ~dropped & ~newly_kept, kept | newly_kept

    undecided = _padded(takes_part, False).gather(1, order)
    kept = torch.zeros_like(undecided)
    if torch.compiler.is_exporting():
        undecided, kept = torch.while_loop(unfinished, decide_some, (undecided, kept))
    else:
        while unfinished(undecided, kept):
            undecided, kept = decide_some(undecided, kept)
    return order, kept


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    """See :func:`ivyolo.ops.nms_rotated`."""
    _checks.nms_rotated(boxes, scores, iou_threshold, labels)
    order, kept = _greedy(
        boxes=boxes[None],
        scores=scores[None],
        labels=None if labels is None else labels[None],
        takes_part=torch.ones_like(scores[None], dtype=torch.bool),
        iou_threshold=iou_threshold,
        limit=None,
    )
    return order[0].index_select(0, kept[0].nonzero()[:, 0])


def nms_rotated_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    *,
    score_threshold: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    """See :func:`ivyolo.ops.nms_rotated_padded`."""
    _checks.nms_rotated_padded(
        boxes, scores, iou_threshold, labels, score_threshold, max_detections
    )
    order, kept = _greedy(
        boxes=boxes,
        scores=scores,
        labels=labels,
        takes_part=widened(scores) > score_threshold,
        iou_threshold=iou_threshold,
        limit=max_detections,
    )
    # Each kept box goes to its place in the result, and all others to one spare place after it.
    places = torch.where(kept, kept.long().cumsum(1) - 1, max_detections).clamp(max=max_detections)
    indices = order.new_full((order.shape[0], max_detections + 1), -1).scatter(1, places, order)
    indices = indices[:, :max_detections].contiguous()
    return indices, (indices >= 0).long().sum(1)
