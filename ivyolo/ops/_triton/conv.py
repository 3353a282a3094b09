"""Convolution with bias, SiLU and a residual, as a matrix product that gathers its own rows."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import launch, load, program_tile

_BLOCK_K = tl.constexpr(32)


@triton.jit
def _accumulate(
    sums: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    image: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    out_channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    PITCH: tl.constexpr,
    SHIFT: tl.constexpr,
    KERNEL: tl.constexpr,
    OUT: tl.constexpr,
) -> tl.tensor:
    """Add one map's share. Its terms run through the taps, and within each through the channels."""
    terms: tl.constexpr = KERNEL * KERNEL * C
    source += image * (height >> SHIFT) * (width >> SHIFT) * PITCH
    for first in range(0, terms, _BLOCK_K):
        term = tl.multiple_of(first, _BLOCK_K) + tl.arange(0, _BLOCK_K)
        tap, channel = (term // C)[None, :], (term % C)[None, :]
        y, x = top + tap // KERNEL, left + tap % KERNEL
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width) & (term < terms)[None, :]
        pixel = (y >> SHIFT) * (width >> SHIFT) + (x >> SHIFT)
        values = tl.load(source + pixel.to(tl.int64) * PITCH + channel, mask=inside, other=0.0)
        real = (term < terms)[:, None] & (out_channel < OUT)
        factors = tl.load(weights + term[:, None] * OUT + out_channel, mask=real, other=0.0)
        sums = tl.dot(values, factors, sums)
    return sums


@triton.jit(do_not_specialize=["height", "width"])
def _conv_kernel(
    out: tl.tensor,
    sources: tl.tuple,
    weights: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    PITCHES: tl.constexpr,
    SHIFTS: tl.constexpr,
    RESIDUAL_PITCH: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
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
            sums, sources[i], weights[i], image, top, left, channel, height, width,
            CHANNELS[i], PITCHES[i], SHIFTS[i], KERNEL, OUT,
        )  # fmt: skip
    z = sums + load(bias + channel, channel < OUT)
    result = z * tl.sigmoid(z)
    row, mask = image * pixels + pixel, (pixel < pixels) & (channel < OUT)
    if RESIDUAL_PITCH:
        result += load(residual + row * RESIDUAL_PITCH + channel, mask)
    tl.store(out + row * OUT + channel, result, mask=mask)


def conv_silu(
    maps: Sequence[Tensor],
    layouts: Sequence[tuple[int, int, int]],
    weights: Sequence[Tensor],
    bias: Tensor,
    residual: Tensor | None,
    residual_pitch: int,
    out: Tensor,
    size: tuple[int, int],
    kernel: int,
    stride: int,
) -> None:
    """Each map has its channels, pitch and shift in ``layouts``, and weights ``[terms, out]``."""
    batch, channels, height, width = out.shape
    block_c = 64 if channels % 64 == 0 else 32 if channels > 16 else 16
    block_p = 128 if channels <= 32 else 64  # wide maps are small, and need more programs
    launch(
        _conv_kernel,
        batch * triton.cdiv(height * width, block_p) * triton.cdiv(channels, block_c),
        *(out, tuple(maps), tuple(weights), bias, out if residual is None else residual, *size),
        *zip(*layouts, strict=True),
        *(residual_pitch, kernel, stride, channels, block_p, block_c),
        num_warps=4,
        num_stages=3,
    )
