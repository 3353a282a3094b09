"""The detection loss. Its shapes depend on the batch alone, so nothing waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo import boxes as geometry
from ivyolo import ops
from ivyolo.model.head import BINS, Predictions, decode, side_logits
from ivyolo.training.box_loss import BOX_LOSSES
from ivyolo.training.config import Recipe

PARTS = ("box", "class", "dfl")


def detection_loss(
    predictions: Predictions,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    recipe: Recipe,
) -> Tensor:
    """The weighted box, class and DFL losses, ``[3]``. Targets are as for ``ops.assign_labels``."""
    logits = predictions.class_logits.float()
    with torch.no_grad():
        assignment = ops.assign_labels(
            logits.sigmoid(),
            predictions.boxes(),
            targets,
            labels,
            image_size,
            strides,
            recipe.top_k,
        )
    # Every target has top_k slots. Those without an anchor read anchor 0 and weigh nothing.
    target_scores, chosen = (
        assignment.target_scores.flatten(1),
        assignment.anchors.clamp(min=0).flatten(1),
    )
    targets, labels = (t.repeat_interleave(recipe.top_k, dim=1) for t in (targets, labels))

    # Cross-entropy against a score q is softplus(logit) - q * logit, and q is 0 nearly everywhere.
    everywhere = (functional.softplus(logits).sum(-1) * ~assignment.ignored).sum()
    assigned = logits.flatten(1).gather(1, chosen * logits.shape[2] + labels.clamp(min=0))
    class_loss = everywhere - (target_scores * assigned).sum()

    anchors = predictions.anchors[chosen]
    box_logits = predictions.box_logits.take_along_dim(chosen[..., None], dim=1)
    predicted = decode(box_logits, anchors)
    targets = targets.where(target_scores[..., None] > 0, predicted.detach())
    targets = geometry.align_angles(targets, predicted[..., 4].detach())
    box_loss = (target_scores * BOX_LOSSES[recipe.box_loss](predicted, targets)).sum()
    dfl_loss = (target_scores * distribution_loss(box_logits, anchors, targets)).sum()

    parts = box_loss * recipe.box_gain, class_loss * recipe.class_gain, dfl_loss * recipe.dfl_gain
    return torch.stack(parts) / target_scores.sum().clamp(min=1)


def distribution_loss(box_logits: Tensor, anchors: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of each side's bins with the two bins round the true distance, averaged."""
    dx, dy = (anchors[..., :2] - targets[..., :2]).unbind(-1)
    offset = torch.stack(geometry.rotate(dx, dy, -targets[..., 4]), dim=-1)
    half = targets[..., 2:4] / 2
    distances = (torch.cat((half + offset, half - offset), -1) / anchors[..., 2:]).clamp(
        0, BINS - 1
    )
    shares = (1 - (distances[..., None] - torch.arange(BINS, device=half.device)).abs()).clamp(
        min=0
    )
    return -(shares * side_logits(box_logits).log_softmax(-1)).sum(-1).mean(-1)
