"""Backbone, neck and heads."""

from itertools import pairwise

from torch import Tensor, nn

from ivyolo.model.blocks import C2f
from ivyolo.model.config import ModelConfig, ScaleSpec
from ivyolo.model.head import Head, Predictions, by_anchor
from ivyolo.ops import BiFusion, Conv, ShuffleSPP
from ivyolo.ops.anchors import anchor_points

LARGEST_STRIDE = 32


class Branch(nn.Module):
    """One camera's P1, and its stages from P2 to P5."""

    def __init__(self, channels: int, size: ScaleSpec) -> None:
        super().__init__()
        self.stem = Conv(channels, size.widths[0], 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(Conv(before, width, 3, 2), C2f(width, width, depth, residual=True))
            for (before, width), depth in zip(pairwise(size.widths), size.depths, strict=True)
        )


class Sum(nn.Module):
    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        return visible + infrared


class PairBackbone(nn.Module):
    """Two branches, fused at P2 to P5. The infrared one goes on from each fused map."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.visible = Branch(3, config.size)
        self.infrared = Branch(1, config.size)
        self.fusions = nn.ModuleList(
            BiFusion(width) if config.bi_fusion else Sum() for width in config.size.widths[1:]
        )

    def forward(self, visible: Tensor, infrared: Tensor) -> list[Tensor]:
        visible, maps = self.visible.stem(visible), [self.infrared.stem(infrared)]
        for level, fuse in enumerate(self.fusions):
            visible = self.visible.stages[level](visible)
            maps.append(fuse(visible, self.infrared.stages[level](maps[-1])))
        return maps[1:]


class SingleBackbone(nn.Module):
    """One camera's branch alone, as a control."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.reads_visible = config.cameras == "visible"
        self.branch = Branch(3 if self.reads_visible else 1, config.size)

    def forward(self, visible: Tensor, infrared: Tensor) -> list[Tensor]:
        maps = [self.branch.stem(visible if self.reads_visible else infrared)]
        for stage in self.branch.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Neck(nn.Module):
    """Shuffle-SPP on the coarsest map, then a path down to the finest and back up."""

    def __init__(self, widths: tuple[int, ...], config: ModelConfig) -> None:
        super().__init__()
        depth, steps = config.size.neck_depth, list(pairwise(widths))
        self.pool = ShuffleSPP(widths[-1], widths[-1])
        if not config.shuffle_spp:
            self.pool.add_module("attention", nn.Identity())
        self.top_down = nn.ModuleList(
            C2f(coarse + fine, fine, depth, residual=False) for fine, coarse in steps
        )
        self.shrink = nn.ModuleList(Conv(fine, fine, 3, 2) for fine, _ in steps)
        self.bottom_up = nn.ModuleList(
            C2f(fine + coarse, coarse, depth, residual=False) for fine, coarse in steps
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [*maps[:-1], self.pool(maps[-1])]
        for level in reversed(range(len(self.top_down))):
            maps[level] = self.top_down[level](maps[level], coarse=maps[level + 1])
        for level, merge in enumerate(self.bottom_up):
            maps[level + 1] = merge(self.shrink[level](maps[level]), maps[level + 1])
        return maps


class IVYOLO(nn.Module):
    """The detector's network.

    Takes ``visible`` ``[N, 3, H, W]`` and ``infrared`` ``[N, 1, H, W]`` in 0..1, with H and W
    multiples of 32, and returns :class:`Predictions` whether it is training or not.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.size.widths[-len(config.strides) :]
        self.backbone = (PairBackbone if config.cameras == "both" else SingleBackbone)(config)
        self.neck = Neck(widths, config)
        self.heads = nn.ModuleList(
            Head(width, stride, config)
            for width, stride in zip(widths, config.strides, strict=True)
        )

    def features(self, visible: Tensor, infrared: Tensor) -> list[Tensor]:
        """The map that each head reads."""
        _check_pair(visible, infrared)
        return self.neck(self.backbone(visible, infrared)[-len(self.heads) :])

    def forward(self, visible: Tensor, infrared: Tensor) -> Predictions:
        maps = self.features(visible, infrared)
        logits = [head(maps[level]) for level, head in enumerate(self.heads)]
        return Predictions(
            by_anchor([classes for classes, _ in logits]),
            by_anchor([box for _, box in logits]),
            anchor_points(visible.shape[2:], self.config.strides, visible.device),
        )


def _check_pair(visible: Tensor, infrared: Tensor) -> None:
    shape = visible.shape
    if len(shape) != 4 or shape[1] != 3 or shape[2] % LARGEST_STRIDE or shape[3] % LARGEST_STRIDE:
        raise ValueError(
            f"visible has shape {list(shape)}, but must have [N, 3, H, W] with H and W multiples of"
            f" {LARGEST_STRIDE}"
        )
    expected = (shape[0], 1, shape[2], shape[3])
    if infrared.shape != expected:
        raise ValueError(
            f"infrared has shape {list(infrared.shape)}, but must have {list(expected)}"
        )
