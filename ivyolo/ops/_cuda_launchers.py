"""The ``BoxKernels`` of a GPU: ``ivyolo._cuda``'s, on the current stream of the tensors' device."""

import math
from typing import Any

import torch
from torch import Tensor

from ivyolo.ops import _native


def box_iou(*, boxes1: Tensor, boxes2: Tensor, out: Tensor) -> None:
    with _native.current_stream(out) as stream:
        _native.load("cuda").box_iou(stream=stream, boxes1=boxes1, boxes2=boxes2, out=out)


def paired_box_iou(*, boxes1: Tensor, boxes2: Tensor, out: Tensor) -> None:
    with _native.current_stream(out) as stream:
        _native.load("cuda").paired_box_iou(stream=stream, boxes1=boxes1, boxes2=boxes2, out=out)


def paired_box_iou_backward(
    *, grad: Tensor, boxes1: Tensor, boxes2: Tensor, grad1: Tensor, grad2: Tensor
) -> None:
    with _native.current_stream(grad) as stream:
        _native.load("cuda").paired_box_iou_backward(
            stream=stream, grad=grad, boxes1=boxes1, boxes2=boxes2, grad1=grad1, grad2=grad2
        )


def nms(
    *, boxes: Tensor, scores: Tensor, labels: Tensor | None, kept: Tensor, iou_threshold: float
) -> int:
    counts = torch.empty(1, dtype=torch.int64, device=boxes.device)
    nms_padded(
        boxes=boxes[None],
        scores=scores[None],
        labels=None if labels is None else labels[None],
        kept=kept[None],
        counts=counts,
        iou_threshold=iou_threshold,
        score_threshold=None,
    )
    return int(counts)


def nms_padded(
    *,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    kept: Tensor,
    counts: Tensor,
    iou_threshold: float,
    score_threshold: float | None,
) -> None:
    extension = _native.load("cuda")
    comparable = scores.nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    order = comparable.argsort(dim=-1, descending=True, stable=True).contiguous()
    candidate_counts = None if score_threshold is None else (scores > score_threshold).sum(-1)
    workspace_bytes = extension.nms_workspace_bytes(boxes=boxes)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=boxes.device)
    with _native.current_stream(boxes) as stream:
        extension.nms(
            stream=stream,
            boxes=boxes,
            order=order,
            candidate_counts=candidate_counts,
            labels=labels,
            workspace=workspace,
            kept=kept,
            counts=counts,
            iou_threshold=iou_threshold,
        )


def pick_anchors(**arguments: Any) -> None:
    with _native.current_stream(arguments["scores"]) as stream:
        _native.load("cuda").pick_anchors(stream=stream, **arguments)
