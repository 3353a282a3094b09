"""The pyramid max-pool.

Forward, the three pools are windows of 1, 2 and 3 radii on the input. A program walks down a strip
of columns and keeps the latest rows' maxima in registers. Backward, ties make the chain matter: one
kernel notes each window's winner, and three more pass the gradient down a level each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._tensors import acc_dtype
from ivyolo.ops._triton.common import launch, load, place, program_tile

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
    LAST: tl.constexpr,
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
        source = x + place(image, channel, row * width + column, pixels, C, LAST)
        readable = inside & (row < height)
        maxima: tl.tuple = (load(source, readable, _LOWEST),)
        for level in tl.static_range(3):
            widest = maxima[level]
            for tap in tl.static_range(level * R + 1, level * R + R + 1):
                step = tap * C if LAST else tap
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
            target = place(image, level * C + channel, centre * width + column, pixels, 4 * C, LAST)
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
def _winners_kernel(
    winners: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
    R: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """For the first 3C channels of ``out``, number the first tap that has its window's maximum."""
    image, channel, pixel, pixels, inside = _elements(height, width, 3 * C, BLOCK_P, BLOCK_C)
    row, column = (pixel // width).to(tl.int32), (pixel % width).to(tl.int32)
    best = load(out + place(image, C + channel, pixel, pixels, 4 * C, LAST), inside)
    winner = tl.full((BLOCK_P, BLOCK_C), -1, tl.int32)
    for down in range(-R, R + 1):
        has_row = inside & (row + down >= 0) & (row + down < height)
        for across in tl.static_range(-R, R + 1):
            exists = has_row & (column + across >= 0) & (column + across < width)
            tap = pixel + down * width + across
            value = load(out + place(image, channel, tap, pixels, 4 * C, LAST), exists)
            wins = exists & (winner < 0) & ((value == best) | (value != value))
            winner = tl.where(wins, (down + R) * (2 * R + 1) + across + R, winner)
    tl.store(winners + place(image, channel, pixel, pixels, 3 * C, LAST), winner, mask=inside)


@triton.jit(do_not_specialize=["level", "height", "width"])
def _route_kernel(
    result: tl.tensor,
    above: tl.tensor,
    grad: tl.tensor,
    winners: tl.tensor,
    level: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ABOVE_C: tl.constexpr,
    C: tl.constexpr,
    LAST: tl.constexpr,
    R: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A level's whole gradient: its own, and the last C channels of ``above`` where it won."""
    image, channel, pixel, pixels, inside = _elements(height, width, C, BLOCK_P, BLOCK_C)
    row, column = (pixel // width).to(tl.int32), (pixel % width).to(tl.int32)
    own = level * C + channel
    total = load(grad + place(image, own, pixel, pixels, 4 * C, LAST), inside)
    for down in range(-R, R + 1):
        has_row = inside & (row - down >= 0) & (row - down < height)
        for across in tl.static_range(-R, R + 1):
            exists = has_row & (column - across >= 0) & (column - across < width)
            window = pixel - down * width - across
            noted = winners + place(image, own, window, pixels, 3 * C, LAST)
            won = tl.load(noted, mask=exists, other=-1) == (down + R) * (2 * R + 1) + across + R
            share = above + place(image, ABOVE_C - C + channel, window, pixels, ABOVE_C, LAST)
            total += tl.where(won, load(share, exists), 0.0)
    tl.store(result + place(image, channel, pixel, pixels, C, LAST), total, mask=inside)


def pyramid_max_pool(x: Tensor, out: Tensor, channels_last: bool, radius: int) -> None:
    if radius == 0:
        torch.cat([x] * 4, dim=1, out=out)
        return
    batch, channels, height, width = x.shape
    # Every element of a thread holds 12 radii of registers, so a thread gets four or fewer.
    narrow = radius <= 2 and x.dtype != torch.float64
    columns, block_c, warps = (8, 16, 1 if narrow else 4) if channels_last else (32, 4, 4)
    tiles = triton.cdiv(width, columns) * triton.cdiv(height, _STRIP_ROWS)
    launch(
        _forward_kernel,
        batch * triton.cdiv(channels, block_c) * tiles,
        *(x, out, height, width, channels, channels_last, radius, _STRIP_ROWS, columns, block_c),
        num_warps=warps,
    )


def pyramid_max_pool_backward(
    grad: Tensor, out: Tensor, grad_x: Tensor, channels_last: bool, radius: int
) -> None:
    batch, channels, height, width = grad_x.shape
    block_p, block_c = (64, 16) if channels_last else (64, 4)
    tiles = batch * triton.cdiv(height * width, block_p)
    settings = channels, channels_last, radius, block_p, block_c

    winners = torch.empty(3 * grad_x.numel(), dtype=torch.int16, device=out.device)
    programs = tiles * triton.cdiv(3 * channels, block_c)
    launch(_winners_kernel, programs, winners, out, height, width, *settings)

    above, above_channels = grad, 4 * channels
    for level in (2, 1, 0):
        result = torch.empty_like(grad_x, dtype=acc_dtype(grad)) if level else grad_x
        launch(
            _route_kernel,
            tiles * triton.cdiv(channels, block_c),
            *(result, above, grad, winners, level, height, width, above_channels, *settings),
        )
        above, above_channels = result, channels
