"""out = silu(conv(cat(maps), weight) + bias) + residual, on channels-last maps.

It is an implicit GEMM: a row of the product is an output pixel, a column is an output channel, and
the terms that are summed run through the kernel's taps and, within each tap, the input channels.
Maps and weights are read where they lie, so concatenation and upsampling cost no copy.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import launch, load, program_tile

_IMAGE_CHANNELS = 4  # red, green, blue and infrared


class Tile(NamedTuple):
    """The part of the output that one program computes."""

    pixels: int
    channels: int


@triton.jit
def _accumulate(
    sums: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    image: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    out_channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LOADED: tl.constexpr,
    FIRST_USED: tl.constexpr,
    USED: tl.constexpr,
    PIXEL_STRIDE: tl.constexpr,
    SHIFT: tl.constexpr,
    KERNEL: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Add one map's terms. LOADED channels of a pixel are read; USED from FIRST_USED on count.

    ``weight`` points to this map's first channel in weights laid out as [OUT, KERNEL, KERNEL, IN].
    SHIFT is 1 for a map of half the size, which is upsampled.
    """
    terms: tl.constexpr = KERNEL * KERNEL * LOADED
    source += image * (height >> SHIFT) * (width >> SHIFT) * PIXEL_STRIDE
    weight += out_channel * (KERNEL * KERNEL * IN) - FIRST_USED
    for first in range(0, terms, BLOCK_K):
        term = tl.multiple_of(first, BLOCK_K) + tl.arange(0, BLOCK_K)
        tap = term // LOADED
        channel = term % LOADED
        used = term < terms

        y = top + (tap // KERNEL)[None, :]
        x = left + (tap % KERNEL)[None, :]
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width) & used[None, :]
        pixel = ((y >> SHIFT) * (width >> SHIFT) + (x >> SHIFT)).to(tl.int64)
        values = tl.load(source + pixel * PIXEL_STRIDE + channel[None, :], mask=inside, other=0.0)
        if USED < LOADED:
            used &= (channel >= FIRST_USED) & (channel < FIRST_USED + USED)
            values = tl.where(used[None, :], values, tl.zeros_like(values))

        mask = used[:, None] & (out_channel < OUT)
        factors = tl.load(weight + (tap * IN + channel)[:, None], mask=mask, other=0.0)
        sums = tl.dot(values, factors, sums)
    return sums


@triton.jit(do_not_specialize=["height", "width"])
def _conv_kernel(
    out: tl.tensor,
    sources: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LOADED: tl.constexpr,
    FIRST_USED: tl.constexpr,
    USED: tl.constexpr,
    PIXEL_STRIDES: tl.constexpr,
    SHIFTS: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    channel, tile = program_tile(OUT, BLOCK_C)
    out_width = tl.cdiv(width, STRIDE)
    pixels = tl.cdiv(height, STRIDE) * out_width
    tiles = tl.cdiv(pixels, BLOCK_P)
    image = tile // tiles
    pixel = (tile % tiles).to(tl.int32) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    top = pixel // out_width * STRIDE - KERNEL // 2
    left = pixel % out_width * STRIDE - KERNEL // 2

    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for i in tl.static_range(len(sources)):
        sums = _accumulate(
            sums,
            sources[i],
            weight,
            image,
            top,
            left,
            channel,
            height,
            width,
            LOADED=LOADED[i],
            FIRST_USED=FIRST_USED[i],
            USED=USED[i],
            PIXEL_STRIDE=PIXEL_STRIDES[i],
            SHIFT=SHIFTS[i],
            KERNEL=KERNEL,
            IN=IN,
            OUT=OUT,
            BLOCK_K=BLOCK_K,
        )
        weight += USED[i]
    z = sums + load(bias + channel, channel < OUT)
    result = z * tl.sigmoid(z)
    row = image * pixels + pixel
    mask = (pixel < pixels) & (channel < OUT)
    if RESIDUAL_STRIDE:
        result += load(residual + row * RESIDUAL_STRIDE + channel, mask)
    tl.store(out + row * OUT + channel, result, mask=mask)


@functools.cache
def tiles_to_try(pixels: int, channels: int, device: torch.device) -> list[Tile]:
    """The largest tile that gives each of the GPU's multiprocessors a program, then its neighbour.

    Large tiles reuse more of what they load, but a small map in large tiles leaves most of the GPU
    idle. Each further tile would cost a compilation on first use.
    """
    processors = _processor_count(device)
    widest = 64 if channels % 64 == 0 else 32 if channels > 16 else 16
    narrow = min(widest, 32)
    shapes = [(128, widest), (64, widest), (64, narrow), (32, narrow), (16, narrow), (16, 16)]
    tiles = [Tile(*shape) for shape in dict.fromkeys(shapes)]
    for index, tile in enumerate(tiles[:-1]):
        if _programs(tile, pixels, channels) >= processors:
            return [tile, tiles[index + 1]]
    return [tiles[-1], tiles[-2]]


def _processor_count(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def _programs(tile: Tile, pixels: int, channels: int) -> int:
    return -(-pixels // tile.pixels) * -(-channels // tile.channels)


def _whole_pixels(x: Tensor, pixel_stride: int) -> tuple[Tensor, int]:
    """One camera's channels of a four-channel image as the whole image, and where they start.

    A stem then loads eight bytes at a time, not two. Any other map is returned as it is.
    """
    if pixel_stride != _IMAGE_CHANNELS:
        return x, 0
    batch, channels, height, width = x.shape
    first = int(x.storage_offset()) % _IMAGE_CHANNELS
    start = int(x.storage_offset()) - first
    pixels = batch * height * width
    end = start + pixels * _IMAGE_CHANNELS
    if first + channels > _IMAGE_CHANNELS or end * x.itemsize > x.untyped_storage().nbytes():
        return x, 0
    return x.as_strided((pixels, _IMAGE_CHANNELS), (_IMAGE_CHANNELS, 1), start), first


def conv_silu(
    *,
    maps: Sequence[tuple[Tensor, int, int]],
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    residual_stride: int,
    out: Tensor,
    height: int,
    width: int,
    stride: int,
    tile: Tile,
) -> None:
    """Each of ``maps`` is a tensor, its pixel stride, and 1 if it is to be upsampled.

    ``weight`` is channels-last, and ``height`` and ``width`` are those of the input.
    """
    batch, out_channels, out_height, out_width = out.shape
    tensors, pixel_strides, shifts = zip(*maps, strict=True)
    sources, first_used = zip(*map(_whole_pixels, tensors, pixel_strides), strict=True)
    launch(
        _conv_kernel,
        batch * _programs(tile, out_height * out_width, out_channels),
        out=out,
        sources=sources,
        weight=weight,
        bias=bias,
        residual=out if residual is None else residual,
        height=height,
        width=width,
        LOADED=tuple(source.shape[1] for source in sources),
        FIRST_USED=first_used,
        USED=tuple(x.shape[1] for x in tensors),
        PIXEL_STRIDES=pixel_strides,
        SHIFTS=shifts,
        RESIDUAL_STRIDE=residual_stride,
        KERNEL=weight.shape[3],
        STRIDE=stride,
        IN=weight.shape[1],
        OUT=out_channels,
        BLOCK_P=tile.pixels,
        BLOCK_C=tile.channels,
        BLOCK_K=32 if tile.pixels > 32 else 64,  # a small tile waits on memory: take longer steps
        num_warps=4 if tile.pixels > 16 else 2,
        num_stages=3,
    )
