"""Backbones. Each takes the two images, and gives the maps at P2 to P5 with ``widths`` channels."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ivyolo.model import mobilenet
from ivyolo.model.blocks import C2f
from ivyolo.model.config import ModelConfig, ScaleSpec
from ivyolo.model.pretrained import TimmBranch
from ivyolo.ops import BiFusion, Conv

# Takes a number of channels, and makes a block that fuses a visible and an infrared map into one.
FusionFactory = Callable[[int], nn.Module]

_CHANNELS = {"visible": 3, "infrared": 1}


class Branch(nn.Module):
    """The paper's branch for one camera: a stem (P1), then YOLOv8-style stages from P2 to P5."""

    def __init__(self, channels: int, size: ScaleSpec) -> None:
        super().__init__()
        self.widths = size.widths[1:]
        self.stem = Conv(channels, size.widths[0], 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(Conv(previous, width, 3, 2), C2f(width, width, depth, residual=True))
            for (previous, width), depth in zip(pairwise(size.widths), size.depths, strict=True)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def _make_branch(camera: str, config: ModelConfig) -> Any:
    if config.backbone is None:
        return Branch(_CHANNELS[camera], config.size)
    if config.backbone == mobilenet.ARCHITECTURE:
        return mobilenet.MobileNetBranch(_CHANNELS[camera])
    return TimmBranch(config.backbone, config.size)


class Sum(nn.Module):
    """Fusion by addition, the control for Bi-Fusion."""

    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        return visible + infrared


class PairBackbone(nn.Module):
    """A branch for each camera, fused at P2 to P5.

    In the paper's network each fused map is also the input of the infrared branch's next stage.
    Pretrained branches run apart, since each of their stages expects the output of the one before.
    """

    def __init__(self, config: ModelConfig, fusion: FusionFactory | None = None) -> None:
        super().__init__()
        self.visible = _make_branch("visible", config)
        self.infrared = _make_branch("infrared", config)
        self.widths: Sequence[int] = self.visible.widths
        self.feeds_back = config.backbone is None
        if fusion is None:
            fusion = BiFusion if config.bi_fusion else lambda channels: Sum()
        self.fusions = nn.ModuleList(fusion(width) for width in self.widths)

    def forward(self, visible: Tensor, infrared: Tensor) -> list[Tensor]:
        if not self.feeds_back:
            levels = zip(self.fusions, self.visible(visible), self.infrared(infrared), strict=True)
            return [fuse(visible_map, infrared_map) for fuse, visible_map, infrared_map in levels]

        visible = self.visible.stem(visible)
        maps = [self.infrared.stem(infrared)]
        for level, fuse in enumerate(self.fusions):
            visible = self.visible.stages[level](visible)
            maps.append(fuse(visible, self.infrared.stages[level](maps[-1])))
        return maps[1:]


class SingleBackbone(nn.Module):
    """One camera's branch alone."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.camera = config.cameras
        self.branch = _make_branch(self.camera, config)
        self.widths: Sequence[int] = self.branch.widths

    def extra_repr(self) -> str:
        return f"camera={self.camera}"

    def forward(self, visible: Tensor, infrared: Tensor) -> list[Tensor]:
        return self.branch(visible if self.camera == "visible" else infrared)
