"""The detection heads, and the decoding of their logits into boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ivyolo.model.config import ModelConfig
from ivyolo.ops import Conv
from ivyolo.ops.conv_block import try_conv_block
from ivyolo.ops.mean_bins import mean_bins


class Predictions(NamedTuple):
    """The network's output at each of its A anchors, level by level and row by row."""

    class_logits: Tensor  # [N, A, classes]
    box_logits: Tensor  # [N, A, 4 * bins], and the angle after them if boxes are rotated
    anchors: Tensor  # [A, 3]: x, y and stride, in pixels

    def boxes(self) -> Tensor:
        """Every anchor's box, as ``[N, A, 5]``."""
        return decode(self.box_logits, self.anchors)


def decode(box_logits: Tensor, anchors: Tensor) -> Tensor:
    """Boxes ``[..., 5]`` in pixels.

    Each side's distance from the anchor, in strides and along the box's own axes, is the mean of a
    distribution over the bins 0, 1, 2, ... (DFL: Li et al. 2020, arXiv:2006.04388).
    """
    distances = mean_bins(box_logits)
    left, top, right, bottom = (distances * anchors[..., 2:]).unbind(-1)
    x = (right - left) / 2
    y = (bottom - top) / 2
    if box_logits.shape[-1] % 4:
        angle = box_logits[..., -1].to(distances.dtype)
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
        width = config.size.head_width
        classes = len(config.names)
        bins = config.bins
        self.class_features = nn.Sequential(Conv(channels, width, 3), Conv(width, width, 3))
        self.box_features = nn.Sequential(Conv(channels, width, 3), Conv(width, width, 3))
        self.classes = nn.Conv2d(width, classes, 1)
        self.box = nn.Conv2d(width, 4 * bins + config.rotated, 1)

        # Start out expecting few objects, in upright boxes of a few strides a side. Boxes that
        # began at the bins' midpoint would overlap small objects too little to be assigned any.
        assert self.classes.bias is not None
        assert self.box.bias is not None
        with torch.no_grad():
            self.classes.bias.fill_(math.log(5 / classes / (640 / stride) ** 2))
            self.box.bias.zero_()
            self.box.bias[: 4 * bins] = -0.4 * torch.arange(bins).repeat(4)
            self.box.weight[4 * bins :] = 0

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        class_logits = _logits(self.classes, self.class_features(x))
        return class_logits, _logits(self.box, self.box_features(x))


def _logits(conv: nn.Module, features: Tensor) -> Tensor:
    fused = try_conv_block(conv, None, "none", [features])
    return conv(features) if fused is None else fused
