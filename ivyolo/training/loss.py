"""The detection loss. Its shapes depend on the batch alone, so nothing waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo import boxes as geometry
from ivyolo import ops
from ivyolo.model.head import Predictions, decode
from ivyolo.ops.reference.mean_bins import side_logits
from ivyolo.training.box_loss import BOX_LOSSES
from ivyolo.training.config import Recipe

PARTS = ("box", "class", "dfl")
_LINEAR_SOFTPLUS = 20.0  # above this, softplus(x) is x in float32


def detection_loss(
    predictions: Predictions,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    recipe: Recipe,
) -> Tensor:
    """The weighted box, class and DFL losses, ``[3]``. Targets are as for ``ops.assign_labels``.

    Anchors are matched to targets by task-aligned assignment (Feng et al. 2021, arXiv:2108.07755).
    """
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
    # Every target has top_k slots. A slot without an anchor reads anchor 0 and has a score of 0.
    target_scores = assignment.target_scores.flatten(1)
    anchor_indices = assignment.anchors.clamp(min=0).flatten(1)
    targets = targets.repeat_interleave(recipe.top_k, dim=1)
    labels = labels.repeat_interleave(recipe.top_k, dim=1)

    # Binary cross-entropy against a target score q is softplus(logit) - q * logit. As q is 0 except
    # in the slots, the second term is gathered and no dense target is built.
    softplus_sum = (_softplus(logits).sum(-1) * ~assignment.ignored).sum()
    logit_indices = anchor_indices * logits.shape[2] + labels.clamp(min=0)
    class_loss = softplus_sum - (target_scores * logits.flatten(1).gather(1, logit_indices)).sum()

    anchors = predictions.anchors[anchor_indices]
    box_logits = _at_anchors(predictions.box_logits, anchor_indices)
    predicted = decode(box_logits, anchors)
    # An empty slot's target becomes its prediction, so that its loss is finite.
    targets = targets.where(target_scores[..., None] > 0, predicted.detach())
    targets = geometry.align_angles(targets, predicted[..., 4].detach())
    box_loss = (target_scores * BOX_LOSSES[recipe.box_loss](predicted, targets)).sum()
    dfl_loss = (target_scores * distribution_loss(box_logits, anchors, targets)).sum()

    parts = box_loss * recipe.box_gain, class_loss * recipe.class_gain, dfl_loss * recipe.dfl_gain
    return torch.stack(parts) / target_scores.sum().clamp(min=1)


def _softplus(logits: Tensor) -> Tensor:
    if not logits.is_cpu:
        return functional.softplus(logits)
    # On a CPU torch's log1p is several times slower than log, and a loss does not need its digits.
    excess = (logits - _LINEAR_SOFTPLUS).relu()
    return ((logits - excess).exp() + 1).log() + excess


def _at_anchors(logits: Tensor, indices: Tensor) -> Tensor:
    """The rows ``[N, K, C]`` of ``logits`` ``[N, A, C]`` that ``indices`` ``[N, K]`` name."""
    if not logits.is_cpu:
        return logits.take_along_dim(indices[..., None], dim=1)
    # On a CPU this has the faster gradient: that of a gather copies all the logits twice.
    batch, anchor_count, _ = logits.shape
    starts = torch.arange(batch, device=indices.device)[:, None] * anchor_count
    return functional.embedding(indices + starts, logits.flatten(0, 1))


def distribution_loss(box_logits: Tensor, anchors: Tensor, targets: Tensor) -> Tensor:
    """Distribution focal loss (Li et al. 2020, arXiv:2006.04388), averaged over the four sides.

    It is the cross-entropy of a side's bins with the two bins on either side of the true distance.
    """
    log_probabilities = side_logits(box_logits).log_softmax(-1)
    bins = log_probabilities.shape[-1]
    dx, dy = (anchors[..., :2] - targets[..., :2]).unbind(-1)
    offset = torch.stack(geometry.rotate(dx, dy, -targets[..., 4]), dim=-1)
    half_size = targets[..., 2:4] / 2
    distances = torch.cat((half_size + offset, half_size - offset), -1) / anchors[..., 2:]
    gaps = distances.clamp(0, bins - 1)[..., None] - torch.arange(bins, device=targets.device)
    bin_weights = (1 - gaps.abs()).clamp(min=0)
    return -(bin_weights * log_probabilities).sum(-1).mean(-1)
