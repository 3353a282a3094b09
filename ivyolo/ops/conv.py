"""The convolution block from which the layers and the network are built."""

from torch import Tensor, nn

from ivyolo.ops.norm import norm_silu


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

    def forward(self, x: Tensor) -> Tensor:
        return norm_silu(self.conv(x), self.norm)
