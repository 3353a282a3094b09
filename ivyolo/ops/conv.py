"""The convolution block from which the layers and the network are built."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo.ops.conv_block import try_conv_block
from ivyolo.ops.norm import norm_silu


def joined(maps: Sequence[Tensor], coarse: Tensor | None) -> Tensor:
    """The channels of ``coarse``, upsampled to twice its size, then those of each of ``maps``."""
    if coarse is not None:
        maps = [functional.interpolate(coarse, scale_factor=2.0), *maps]
    return maps[0] if len(maps) == 1 else torch.cat(tuple(maps), dim=1)


class Conv(nn.Module):
    """Convolution, batch norm and SiLU (Eq. 1), padded so that only ``stride`` shrinks the map."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)

    def forward(
        self, *maps: Tensor, coarse: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Reads the channels of ``coarse`` at twice its size, then those of each of ``maps``.

        ``residual`` is added to the result.
        """
        fused = try_conv_block(self.conv, self.norm, "silu", maps, coarse, residual)
        if fused is not None:
            return fused
        x = norm_silu(self.conv(joined(maps, coarse)), self.norm)
        return x if residual is None else residual + x
