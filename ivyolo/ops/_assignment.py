"""What the kernel and the reference of label assignment share: its result and its last step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Assignment(NamedTuple):
    """The result of :func:`assign_labels`, for B images, M targets and A anchors."""

    anchors: Tensor  # [B, M, top_k] int64: the anchors that serve each target, and -1 for none
    target_scores: Tensor  # [B, M, top_k] float32: the score that each should learn, and 0 for none
    ignored: Tensor  # [B, A] bool: the anchors in an ignore region that serve no target


def smallest_target_side(strides: Sequence[int]) -> float:
    """A target is grown to this size when the anchors inside it are sought."""
    return 2.0 * strides[0]


def resolve_picks(anchors: Tensor, ious: Tensor, alignments: Tensor, ignored: Tensor) -> Assignment:
    """Give each picked anchor to the target with the highest IoU, and scale the target scores."""
    # A claim packs the IoU's bits, which rise with a positive float, above a number that falls with
    # the target's index. So the largest claim has the highest IoU, and on a tie the first target.
    is_pick = anchors >= 0
    tie_break = torch.arange(anchors.shape[1], 0, -1, device=anchors.device)[:, None]
    claims = torch.where(is_pick, ious.view(torch.int32).long() * 2**32 + tie_break, 0).flatten(1)
    picked = anchors.clamp(min=0).flatten(1)
    best = torch.zeros_like(ignored, dtype=torch.int64).scatter_reduce_(1, picked, claims, "amax")
    won = (best.gather(1, picked) == claims).view_as(anchors) & is_pick

    ious, alignments = ious * won, alignments * won
    target_scores = alignments / alignments.amax(-1, keepdim=True) * ious.amax(-1, keepdim=True)
    return Assignment(
        anchors=anchors.where(won, -1),
        target_scores=target_scores.where(won, 0),
        ignored=(ignored != 0) & (best == 0),
    )
