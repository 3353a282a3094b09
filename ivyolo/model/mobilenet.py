"""The recommended pretrained branch: MobileNetV4-Conv-Small (Qin et al. 2024, arXiv:2404.10518).

It is defined here, and not left to timm, so that its checkpoints open where timm is not installed.
"""

from typing import NamedTuple

from torch import Tensor, nn

from ivyolo.ops.conv_block import ConvSequence

ARCHITECTURE = "mobilenetv4_conv_small"


class ConvNorm(ConvSequence):
    """Convolution and batch norm, followed by ReLU unless ``relu`` is false."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        relu: bool = True,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels)
        self.activation = nn.ReLU(inplace=True) if relu else nn.Identity()


class BlockSpec(NamedTuple):
    """The shape of an inverted bottleneck. A kernel size of 0 leaves that convolution out."""

    expanded_channels: int
    first_kernel: int  # of the depthwise convolution before the expansion
    middle_kernel: int  # of the depthwise convolution after it


class InvertedBottleneck(nn.Module):
    """The paper's universal inverted bottleneck. It is residual unless it has a stride."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, spec: BlockSpec) -> None:
        super().__init__()
        expanded = spec.expanded_channels
        self.layers = nn.Sequential()
        if spec.first_kernel:
            self.layers.append(
                ConvNorm(
                    in_channels, in_channels, spec.first_kernel, groups=in_channels, relu=False
                )
            )
        self.layers.append(ConvNorm(in_channels, expanded))
        if spec.middle_kernel:
            self.layers.append(
                ConvNorm(expanded, expanded, spec.middle_kernel, stride, groups=expanded)
            )
        self.layers.append(ConvNorm(expanded, out_channels, relu=False))
        self.residual = stride == 1

    def forward(self, x: Tensor) -> Tensor:
        out = self.layers(x)
        return x + out if self.residual else out


_P4_BLOCKS = [BlockSpec(192, 5, 5), *[BlockSpec(192, 0, 3)] * 4, BlockSpec(384, 3, 0)]
_P5_BLOCKS = [
    BlockSpec(576, 3, 3),
    BlockSpec(512, 5, 5),
    BlockSpec(512, 0, 5),
    BlockSpec(384, 0, 5),
    BlockSpec(512, 0, 3),
    BlockSpec(512, 0, 3),
]


def _stage(in_channels: int, out_channels: int, specs: list[BlockSpec]) -> nn.Sequential:
    stage = nn.Sequential(InvertedBottleneck(in_channels, out_channels, 2, specs[0]))
    for spec in specs[1:]:
        stage.append(InvertedBottleneck(out_channels, out_channels, 1, spec))
    return stage


class MobileNetBranch(nn.Module):
    """One camera's maps at P2 to P5. The classifier's last, 960-channel layer is left out."""

    widths = (32, 64, 96, 128)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = ConvNorm(channels, 32, 3, 2)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(ConvNorm(32, 32, 3, 2), ConvNorm(32, 32)),
                nn.Sequential(ConvNorm(32, 96, 3, 2), ConvNorm(96, 64)),
                _stage(64, 96, _P4_BLOCKS),
                _stage(96, 128, _P5_BLOCKS),
            ]
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
