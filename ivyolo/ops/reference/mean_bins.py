"""The distances that box logits stand for."""

from contextlib import nullcontext

import torch
from torch import Tensor


def side_logits(box_logits: Tensor) -> Tensor:
    """``[..., 4, bins]`` for the distances to the left, top, right and bottom, at least float32."""
    bins = box_logits.shape[-1] // 4
    dtype = torch.promote_types(box_logits.dtype, torch.float32)
    return box_logits[..., : 4 * bins].to(dtype).unflatten(-1, (4, bins))


def mean_bins(logits: Tensor) -> Tensor:
    """The contract is that of :func:`ivyolo.ops.mean_bins.mean_bins`."""
    probabilities = side_logits(logits).softmax(-1)
    bins = probabilities.shape[-1]
    distances = torch.arange(bins, dtype=probabilities.dtype, device=probabilities.device)
    device = probabilities.device.type
    is_autocast = torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
        return probabilities @ distances
