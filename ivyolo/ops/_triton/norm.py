"""Batch norm in training mode with its SiLU, on channels-last data seen as rows of channels.

Each direction is two launches. In the first, at most _PARTS programs to a block of channels each
sum their share of the rows. In the second every program adds up those parts for itself.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import launch, load, program_tile

_PARTS = tl.constexpr(256)
_BLOCK_R = tl.constexpr(128)
_BLOCK_C = tl.constexpr(16)


@triton.jit
def _rows(first: tl.tensor, channel: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tuple:
    row = first + tl.arange(0, _BLOCK_R)[:, None]
    return row, (row < rows) & (channel < C)


@triton.jit
def _store_sums(
    sums: tl.tensor, first: tl.tensor, second: tl.tensor, channel: tl.tensor, C: tl.constexpr
) -> None:
    tl.store(sums + channel, tl.sum(first, axis=0, keep_dims=True), mask=channel < C)
    tl.store(sums + C + channel, tl.sum(second, axis=0, keep_dims=True), mask=channel < C)


@triton.jit
def _totals(sums: tl.tensor, channel: tl.tensor, parts: tl.tensor, C: tl.constexpr) -> tl.tuple:
    part = tl.arange(0, _PARTS)[:, None]
    own, mask = sums + part * 2 * C + channel, (part < parts) & (channel < C)
    first = tl.sum(load(own, mask), axis=0, keep_dims=True)
    return first, tl.sum(load(own + C, mask), axis=0, keep_dims=True)


@triton.jit
def _origin(x: tl.tensor, channel: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A value from the middle of the data. Sums are taken about it, lest a large mean cancel."""
    row = rows.to(tl.int64) * (2 * tl.arange(0, 8)[:, None] + 1) // 17
    samples = load(x + row * C + channel, (row < rows) & (channel < C))
    return tl.sum(samples, axis=0, keep_dims=True) / 8


@triton.jit(do_not_specialize=["rows", "parts"])
def _moments_kernel(
    sums: tl.tensor, x: tl.tensor, rows: tl.tensor, parts: tl.tensor, C: tl.constexpr
) -> None:
    channel, part = program_tile(C, _BLOCK_C)
    origin = _origin(x, channel, rows, C)
    totals = tl.zeros((_BLOCK_R, _BLOCK_C), origin.dtype)
    squares = tl.zeros_like(totals)
    first = part * _BLOCK_R
    while first < rows:
        row, mask = _rows(first, channel, rows, C)
        values = tl.where(mask, load(x + row * C + channel, mask) - origin, 0.0)
        totals += values
        squares += values * values
        first += parts * _BLOCK_R
    _store_sums(sums + part * 2 * C, totals, squares, channel, C)


@triton.jit(do_not_specialize=["rows", "parts"])
def _apply_kernel(
    sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    C: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    channel, part = program_tile(C, _BLOCK_C)
    total, squares = _totals(sums, channel, parts, C)
    drift = total / rows
    mean, variance = _origin(x, channel, rows, C) + drift, squares / rows - drift * drift
    variance = tl.where(variance < 0, 0.0, variance)
    tl.store(statistics + channel, mean, mask=(channel < C) & (part == 0))
    tl.store(statistics + C + channel, variance, mask=(channel < C) & (part == 0))

    gain = load(weight + channel, channel < C) / tl.sqrt(variance + EPS)
    shift = load(bias + channel, channel < C)
    first = part * _BLOCK_R
    while first < rows:
        row, mask = _rows(first, channel, rows, C)
        z = (load(x + row * C + channel, mask) - mean) * gain + shift
        tl.store(out + row * C + channel, z * tl.sigmoid(z), mask=mask)
        first += parts * _BLOCK_R


@triton.jit(do_not_specialize=["rows", "parts"])
def _backward_kernel(
    sums: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    grad_x: tl.tensor,
    grad_parameters: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    C: tl.constexpr,
    PITCH: tl.constexpr,
    EPS: tl.constexpr,
    SUMMING: tl.constexpr,
) -> None:
    channel, part = program_tile(C, _BLOCK_C)
    mean = load(statistics + channel, channel < C)
    inverse_std = 1 / tl.sqrt(load(statistics + C + channel, channel < C, 1.0) + EPS)
    scale, shift = load(weight + channel, channel < C), load(bias + channel, channel < C)
    if SUMMING:
        by_weight = tl.zeros((_BLOCK_R, _BLOCK_C), mean.dtype)
        by_bias = tl.zeros_like(by_weight)
    else:
        by_weight, by_bias = _totals(sums, channel, parts, C)
        tl.store(grad_parameters + channel, by_weight, mask=(channel < C) & (part == 0))
        tl.store(grad_parameters + C + channel, by_bias, mask=(channel < C) & (part == 0))
        by_weight, by_bias = by_weight / rows, by_bias / rows

    first = part * _BLOCK_R
    while first < rows:
        row, mask = _rows(first, channel, rows, C)
        normal = (load(x + row * C + channel, mask) - mean) * inverse_std
        z = normal * scale + shift
        gate = tl.sigmoid(z)
        grad_z = load(grad + row * PITCH + channel, mask) * gate * (1 + z * (1 - gate))
        if SUMMING:
            by_weight += grad_z * normal
            by_bias += grad_z
        else:
            result = scale * inverse_std * (grad_z - by_bias - normal * by_weight)
            tl.store(grad_x + row * C + channel, result, mask=mask)
        first += parts * _BLOCK_R
    if SUMMING:
        _store_sums(sums + part * 2 * C, by_weight, by_bias, channel, C)


def _plan(statistics: Tensor, rows: int, channels: int) -> tuple[int, int, Tensor]:
    """The number of programs, the number of parts, and room for the parts' sums."""
    parts = min(triton.cdiv(rows, _BLOCK_R.value), _PARTS.value)
    sums = torch.empty((parts, 2, channels), dtype=statistics.dtype, device=statistics.device)
    return parts * triton.cdiv(channels, _BLOCK_C.value), parts, sums


def batch_norm_silu(*arguments: Any) -> None:
    """Takes what its namesake in kernels/cpu/kernels.h takes, as tensors."""
    *tensors, rows, channels, eps = arguments
    programs, parts, sums = _plan(tensors[-1], rows, channels)
    launch(_moments_kernel, programs, sums, tensors[0], rows, parts, channels, num_warps=8)
    launch(_apply_kernel, programs, sums, *tensors, rows, parts, channels, eps, num_warps=8)


def batch_norm_silu_backward(*arguments: Any) -> None:
    """Takes what its namesake in kernels/cpu/kernels.h takes, as tensors."""
    *tensors, rows, channels, pitch, eps = arguments
    programs, parts, sums = _plan(tensors[-1], rows, channels)
    for summing in (True, False):
        settings = rows, parts, channels, pitch, eps, summing
        launch(_backward_kernel, programs, sums, *tensors, *settings, num_warps=8)
