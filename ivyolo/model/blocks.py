"""The residual blocks of the backbone and the neck."""

from torch import Tensor, nn

from ivyolo.ops import Conv


class Bottleneck(nn.Module):
    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.first = Conv(channels, channels, 3)
        self.second = Conv(channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), residual=x if self.residual else None)


class C2f(nn.Module):
    """Pass half the channels through a chain of bottlenecks, and merge every stage of it."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = out_channels // 2
        self.split = Conv(in_channels, 2 * half)
        self.chain = nn.ModuleList(Bottleneck(half, residual) for _ in range(depth))
        self.merge = Conv((2 + depth) * half, out_channels)

    def forward(self, *maps: Tensor, coarse: Tensor | None = None) -> Tensor:
        stages = list(self.split(*maps, coarse=coarse).chunk(2, dim=1))
        if self.training:  # once, where the convolution and its gradient would each copy the slice
            stages[1] = stages[1].clone()
        for bottleneck in self.chain:
            stages.append(bottleneck(stages[-1]))
        return self.merge(*stages)
