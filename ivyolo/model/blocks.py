"""The residual blocks of the backbone and the neck."""

from torch import Tensor, nn

from ivyolo.ops import Conv


class Bottleneck(nn.Module):
    """Two 3 x 3 Convs, to whose output the input is added if ``residual``."""

    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.first = Conv(channels, channels, 3)
        self.second = Conv(channels, channels, 3)
        self.residual = residual

    def extra_repr(self) -> str:
        return f"residual={self.residual}"

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), residual=x if self.residual else None)


class C2f(nn.Module):
    """YOLOv8's block: half the channels pass through a chain of bottlenecks, and a 1 x 1 Conv
    merges the two halves with the output of every bottleneck. It is called like a :class:`Conv`."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = out_channels // 2
        self.split = Conv(in_channels, 2 * half)
        self.chain = nn.ModuleList(Bottleneck(half, residual) for _ in range(depth))
        self.merge = Conv((2 + depth) * half, out_channels)

    def forward(self, *maps: Tensor, coarse: Tensor | None = None) -> Tensor:
        stages = list(self.split(*maps, coarse=coarse).chunk(2, dim=1))
        if self.training and not stages[1].is_cpu:
            # Otherwise torch's convolution and its gradient would each make a dense copy.
            # The CPU's kernel reads a slice where it lies.
            stages[1] = stages[1].clone()
        for bottleneck in self.chain:
            stages.append(bottleneck(stages[-1]))
        return self.merge(*stages)
