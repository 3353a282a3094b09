"""The detection heads, and the meaning of what they give."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ivyolo.model.config import ModelConfig
from ivyolo.ops import Conv

BINS = 16


class Predictions(NamedTuple):
    """What the network says at each of its A anchors, level by level and row by row."""

    class_logits: Tensor  # [N, A, classes]
    box_logits: Tensor  # [N, A, 4 * BINS], and the angle after them if boxes are rotated
    anchors: Tensor  # [A, 3]: x, y and stride, in pixels

    def boxes(self) -> Tensor:
        """Every anchor's box, as ``[N, A, 5]``."""
        return decode(self.box_logits, self.anchors)


def side_logits(box_logits: Tensor) -> Tensor:
    """``[..., 4, BINS]`` for the distances to the left, top, right and bottom, at least float32."""
    dtype = torch.promote_types(box_logits.dtype, torch.float32)
    return box_logits[..., : 4 * BINS].to(dtype).unflatten(-1, (4, BINS))


def decode(box_logits: Tensor, anchors: Tensor) -> Tensor:
    """Boxes ``[..., 5]`` in pixels. A side lies at the mean of its bins, in the box's own axes."""
    probabilities = side_logits(box_logits).softmax(-1)
    bins = torch.arange(BINS, dtype=probabilities.dtype, device=probabilities.device)
    device = probabilities.device.type
    with (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    ):
        left, top, right, bottom = ((probabilities @ bins) * anchors[..., 2:]).unbind(-1)
    x, y = (right - left) / 2, (bottom - top) / 2
    if box_logits.shape[-1] > 4 * BINS:
        angle = box_logits[..., -1].to(probabilities.dtype)
        x, y = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
    else:
        angle = torch.zeros_like(x)
    return torch.stack(
        (anchors[..., 0] + x, anchors[..., 1] + y, left + right, top + bottom, angle), dim=-1
    )


def by_anchor(maps: Sequence[Tensor]) -> Tensor:
    """Maps ``[N, C, H, W]`` of all levels as one ``[N, A, C]``."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1)


class Head(nn.Module):
    """One level's two branches: class logits and box logits."""

    def __init__(self, channels: int, stride: int, config: ModelConfig) -> None:
        super().__init__()
        width, classes = config.size.head_width, len(config.names)
        self.class_features = nn.Sequential(Conv(channels, width, 3), Conv(width, width, 3))
        self.box_features = nn.Sequential(Conv(channels, width, 3), Conv(width, width, 3))
        self.classes = nn.Conv2d(width, classes, 1)
        self.box = nn.Conv2d(width, 4 * BINS + config.rotated, 1)

        # Start out expecting few objects, in upright boxes of a few strides a side. Boxes that
        # began at the bins' midpoint would overlap small objects too little to be assigned any.
        assert self.classes.bias is not None
        assert self.box.bias is not None
        with torch.no_grad():
            self.classes.bias.fill_(math.log(5 / classes / (640 / stride) ** 2))
            self.box.bias.zero_()
            self.box.bias[: 4 * BINS] = -0.4 * torch.arange(BINS).repeat(4)
            self.box.weight[4 * BINS :] = 0

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.classes(self.class_features(x)), self.box(self.box_features(x))
