"""The pyramid max-pool. With pool the maximum over a window of 2R + 1 pixels a side,

    out = cat(x, pool(x), pool(pool(x)), pool(pool(pool(x))))

Forward, the three pools are windows of radius R, 2R and 3R on x. A program walks down a strip of
columns and keeps the latest rows' maxima in registers. Backward, the pools must be taken one by
one, so that ties go where torch sends them: one kernel stores each window's argmax, and three more
launches pass the gradient down a level each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._tensors import acc_dtype
from ivyolo.ops._triton.common import element_offset, launch, load, program_tile

_LOWEST = tl.constexpr(float("-inf"))
_STRIP_ROWS = 32


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = (value,)
    for _ in tl.static_range(1, COUNT):
        values = values + (value,)  # noqa: RUF005 (Triton has no unpacking)
    return values


@triton.jit
def _slide(pending: tl.tuple, row: tl.tensor) -> tl.tuple:
    """Let ``row`` into the windows that are still open; return the one it closes, and the rest."""
    rest: tl.tuple = ()
    for i in tl.static_range(1, len(pending)):
        rest = rest + (_larger(pending[i], row),)  # noqa: RUF005
    return _larger(pending[0], row), rest + (row,)  # noqa: RUF005


@triton.jit(do_not_specialize=["height", "width"])
def _forward_kernel(
    x: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    R: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    channel, rest = program_tile(C, BLOCK_C)
    strips, bands = tl.cdiv(width, BLOCK_W), tl.cdiv(height, ROWS)
    column = (rest % strips).to(tl.int32) * BLOCK_W + tl.arange(0, BLOCK_W)[:, None]
    top, image = rest // strips % bands * ROWS, rest // strips // bands
    bottom = tl.minimum(top + ROWS, height)
    pixels = height.to(tl.int64) * width
    inside = (channel < C) & (column < width)

    # A window of 2r + 1 rows has 2r of them waiting when its last one comes.
    lowest = tl.where(inside, _LOWEST, _LOWEST).to(load(x, False).dtype)
    first = _repeated(lowest, 2 * R)
    second = _repeated(lowest, 4 * R)
    third = _repeated(lowest, 6 * R)
    row = tl.maximum(top - 3 * R, 0)
    while row < bottom + 3 * R:
        source = x + element_offset(image, channel, row * width + column, pixels, C, CHANNELS_LAST)
        readable = inside & (row < height)
        maxima: tl.tuple = (load(source, readable, _LOWEST),)
        for level in tl.static_range(3):
            widest = maxima[level]
            for tap in tl.static_range(level * R + 1, level * R + R + 1):
                step = tap * C if CHANNELS_LAST else tap
                left = load(source - step, readable & (column >= tap), _LOWEST)
                right = load(source + step, readable & (column + tap < width), _LOWEST)
                widest = _larger(widest, _larger(left, right))
            maxima = maxima + (widest,)  # noqa: RUF005
        once, first = _slide(first, maxima[1])
        twice, second = _slide(second, maxima[2])
        thrice, third = _slide(third, maxima[3])

        results = maxima[0], once, twice, thrice
        for level in tl.static_range(4):
            centre = row - level * R
            target = element_offset(
                image, level * C + channel, centre * width + column, pixels, 4 * C, CHANNELS_LAST
            )
            tl.store(
                out + target, results[level], mask=inside & (centre >= top) & (centre < bottom)
            )
        row += 1


@triton.jit
def _elements(
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tuple:
    """This program's block of pixels and channels, and the number of its image."""
    channel, rest = program_tile(C, BLOCK_C)
    pixels = height.to(tl.int64) * width
    blocks = tl.cdiv(pixels, BLOCK_P)
    pixel = rest % blocks * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    return rest // blocks, channel, pixel, pixels, (channel < C) & (pixel < pixels)


@triton.jit(do_not_specialize=["height", "width"])
def _argmax_kernel(
    argmax: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    R: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """For the first 3C channels of ``out``, store the first tap that has its window's maximum."""
    image, channel, pixel, pixels, inside = _elements(height, width, 3 * C, BLOCK_P, BLOCK_C)
    row, column = (pixel // width).to(tl.int32), (pixel % width).to(tl.int32)
    best = load(
        out + element_offset(image, C + channel, pixel, pixels, 4 * C, CHANNELS_LAST), inside
    )
    best_tap = tl.full((BLOCK_P, BLOCK_C), -1, tl.int32)
    for down in range(-R, R + 1):
        has_row = inside & (row + down >= 0) & (row + down < height)
        for across in tl.static_range(-R, R + 1):
            exists = has_row & (column + across >= 0) & (column + across < width)
            tap = pixel + down * width + across
            value = load(
                out + element_offset(image, channel, tap, pixels, 4 * C, CHANNELS_LAST), exists
            )
            wins = exists & (best_tap < 0) & ((value == best) | (value != value))
            best_tap = tl.where(wins, (down + R) * (2 * R + 1) + across + R, best_tap)
    tl.store(
        argmax + element_offset(image, channel, pixel, pixels, 3 * C, CHANNELS_LAST),
        best_tap,
        mask=inside,
    )


@triton.jit(do_not_specialize=["level", "height", "width"])
def _level_backward_kernel(
    result: tl.tensor,
    above: tl.tensor,
    grad: tl.tensor,
    argmax: tl.tensor,
    level: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ABOVE_C: tl.constexpr,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    R: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A level's gradient: its part of ``grad``, plus the next level's wherever it is the argmax.

    The next level's gradient is the last C channels of ``above``.
    """
    image, channel, pixel, pixels, inside = _elements(height, width, C, BLOCK_P, BLOCK_C)
    row, column = (pixel // width).to(tl.int32), (pixel % width).to(tl.int32)
    level_channel = level * C + channel
    total = load(
        grad + element_offset(image, level_channel, pixel, pixels, 4 * C, CHANNELS_LAST), inside
    )
    for down in range(-R, R + 1):
        has_row = inside & (row - down >= 0) & (row - down < height)
        for across in tl.static_range(-R, R + 1):
            exists = has_row & (column - across >= 0) & (column - across < width)
            window = pixel - down * width - across
            stored = argmax + element_offset(
                image, level_channel, window, pixels, 3 * C, CHANNELS_LAST
            )
            won = tl.load(stored, mask=exists, other=-1) == (down + R) * (2 * R + 1) + across + R
            grad_above = above + element_offset(
                image, ABOVE_C - C + channel, window, pixels, ABOVE_C, CHANNELS_LAST
            )
            total += tl.where(won, load(grad_above, exists), 0.0)
    tl.store(
        result + element_offset(image, channel, pixel, pixels, C, CHANNELS_LAST), total, mask=inside
    )


def pyramid_max_pool(*, x: Tensor, out: Tensor, channels_last: bool, radius: int) -> None:
    if radius == 0:
        torch.cat([x] * 4, dim=1, out=out)
        return
    batch, channels, height, width = x.shape
    block_columns, block_channels = (8, 16) if channels_last else (32, 4)
    # Each element takes 12 * radius registers, so a thread gets four elements or fewer.
    fits_one_warp = channels_last and radius <= 2 and x.dtype != torch.float64
    strips = triton.cdiv(width, block_columns) * triton.cdiv(height, _STRIP_ROWS)
    launch(
        _forward_kernel,
        batch * triton.cdiv(channels, block_channels) * strips,
        x=x,
        out=out,
        height=height,
        width=width,
        C=channels,
        CHANNELS_LAST=channels_last,
        R=radius,
        ROWS=_STRIP_ROWS,
        BLOCK_W=block_columns,
        BLOCK_C=block_channels,
        num_warps=1 if fits_one_warp else 4,
    )


def pyramid_max_pool_backward(
    *, grad: Tensor, out: Tensor, grad_x: Tensor, channels_last: bool, radius: int
) -> None:
    batch, channels, height, width = grad_x.shape
    block_pixels = 64
    block_channels = 16 if channels_last else 4
    pixel_blocks = batch * triton.cdiv(height * width, block_pixels)
    geometry = {
        "height": height,
        "width": width,
        "C": channels,
        "CHANNELS_LAST": channels_last,
        "R": radius,
        "BLOCK_P": block_pixels,
        "BLOCK_C": block_channels,
    }

    argmax = torch.empty(3 * grad_x.numel(), dtype=torch.int16, device=out.device)
    programs = pixel_blocks * triton.cdiv(3 * channels, block_channels)
    launch(_argmax_kernel, programs, argmax=argmax, out=out, **geometry)

    above = grad
    for level in (2, 1, 0):
        result = torch.empty_like(grad_x, dtype=acc_dtype(grad)) if level else grad_x
        launch(
            _level_backward_kernel,
            pixel_blocks * triton.cdiv(channels, block_channels),
            result=result,
            above=above,
            grad=grad,
            argmax=argmax,
            level=level,
            ABOVE_C=above.shape[1],
            **geometry,
        )
        above = result
