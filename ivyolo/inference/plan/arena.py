"""Where a plan's feature maps lie in memory. Maps that are never needed together share space."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivyolo.inference.plan.quantization import Levels
from ivyolo.ops import _cpu_conv, _native

LINE = 64  # bytes in a cache line


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def allocate(size: int) -> np.ndarray:
    """An arena that starts on a cache line. numpy asks Linux for huge pages for it."""
    memory = np.empty(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size]


@dataclass(eq=False)
class Buffer:
    """A feature map's storage: channels-last, with ``halo`` pixels of padding all round."""

    channels: int  # as stored, which is a whole number of groups except in the input image
    height: int
    width: int
    dtype: torch.dtype
    levels: Levels = field(default_factory=Levels)
    halo: int = 0
    halo_is_lowest: bool = False  # for a max-pool; otherwise the padding stands for 0
    start: int = 0  # in the arena

    @property
    def pixel_stride(self) -> int:
        return self.channels * self.dtype.itemsize

    @property
    def row_stride(self) -> int:
        return (self.width + self.halo) * self.pixel_stride

    @property
    def _lead(self) -> int:
        return round_up(self.halo * (self.row_stride + self.pixel_stride), LINE)

    @property
    def origin(self) -> int:
        """The offset of pixel (0, 0)."""
        return self.start + self._lead

    @property
    def size(self) -> int:
        return self._lead + (self.height + self.halo) * self.row_stride

    def view(self, first_channel: int = 0, words: int = 0, upsampled: bool = False) -> Any:
        return _native.load("cpu").plan.View(
            offset=self.origin + first_channel * self.dtype.itemsize,
            row_stride=self.row_stride,
            pixel_stride=self.pixel_stride,
            element=_cpu_conv.element_of(self.dtype),
            words=words,
            upsampled=upsampled,
        )

    def destination(self, input_scale: float = 1.0) -> Any:
        if self.dtype == torch.uint8:
            fill = 0 if self.halo_is_lowest else self.levels.zero * 0x01010101
        else:
            minus_infinity = 0xFF800000 if self.dtype == torch.float32 else 0xFF80FF80
            fill = minus_infinity if self.halo_is_lowest else 0
        return _native.load("cpu").plan.Destination(
            view=self.view(),
            height=self.height,
            width=self.width,
            halo=self.halo,
            halo_fill=fill,
            scale=input_scale / self.levels.scale,
            zero=self.levels.zero,
        )

    def tensor(self, arena: Tensor, channels: int) -> Tensor:
        """The first ``channels`` as ``[1, C, H, W]``, sharing the arena's memory."""
        rows = arena[self.origin : self.origin + self.height * self.row_stride].view(self.dtype)
        pixels = rows.view(1, self.height, -1, self.channels)[:, :, : self.width, :channels]
        return pixels.permute(0, 3, 1, 2)


def place(lifetimes: dict[Buffer, tuple[int, int]], start: int) -> int:
    """Set each buffer's ``start``, given its first and last step. Returns the arena's size.

    Each takes the lowest gap that fits, so the memory in use stays small, and warm in the cache.
    """
    live: list[Buffer] = []
    end = start
    for buffer, (first_step, _) in sorted(lifetimes.items(), key=lambda item: item[1][0]):
        live = [other for other in live if lifetimes[other][1] >= first_step]
        buffer.start = start
        for other in sorted(live, key=lambda other: other.start):
            if buffer.start + buffer.size <= other.start:
                break
            buffer.start = round_up(other.start + other.size, LINE)
        live.append(buffer)
        end = max(end, buffer.start + buffer.size)
    return end
