"""The anchor points of an anchor-free head: one at the centre of each cell of each level."""

from collections.abc import Sequence

import torch
from torch import Tensor


def anchor_points(
    image_size: Sequence[int], strides: Sequence[int], device: torch.device
) -> Tensor:
    """``[A, 3]``: the x, y and stride of each cell's centre, level by level and row by row."""
    levels = []
    for stride in strides:
        rows, columns = (
            (torch.arange(side // stride, dtype=torch.float32, device=device) + 0.5) * stride
            for side in image_size
        )
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        levels.append(torch.stack((x, y, torch.full_like(x, stride)), dim=-1).flatten(0, 1))
    return torch.cat(levels)
