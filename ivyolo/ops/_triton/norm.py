"""out = silu((x - mean) / sqrt(variance + eps) * weight + bias), with the batch's own statistics.

``x`` is a channels-last map, seen as rows of channels. Each direction is two launches. In the
first, up to _PARTS programs for each block of channels sum their share of the rows. In the second,
every program adds up those partial sums for itself, so no atomics are needed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import load, program_tile
from ivyolo.ops._triton.relaunch import relaunch

_PARTS = tl.constexpr(256)
_BLOCK_R = tl.constexpr(128)
_BLOCK_C = tl.constexpr(16)


@triton.jit
def _row_block(first: tl.tensor, channel: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tuple:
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
    """Add up the partial sums, which are laid out as [parts, 2, C]."""
    part = tl.arange(0, _PARTS)[:, None]
    pointers = sums + part * 2 * C + channel
    mask = (part < parts) & (channel < C)
    first = tl.sum(load(pointers, mask), axis=0, keep_dims=True)
    return first, tl.sum(load(pointers + C, mask), axis=0, keep_dims=True)


@triton.jit
def _origin(x: tl.tensor, channel: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The mean of eight rows. It is subtracted before summing, so a large mean costs no digits."""
    row = rows.to(tl.int64) * (2 * tl.arange(0, 8)[:, None] + 1) // 17
    samples = load(x + row * C + channel, (row < rows) & (channel < C))
    return tl.sum(samples, axis=0, keep_dims=True) / 8


@triton.jit
def _move_towards(
    running: tl.tensor, value: tl.tensor, momentum: tl.tensor, mask: tl.tensor
) -> None:
    before = load(running, mask)
    tl.store(running, (before + (value - before) * momentum).to(value.dtype), mask=mask)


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
        row, mask = _row_block(first, channel, rows, C)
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
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    momentum: tl.float64,
    C: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    channel, part = program_tile(C, _BLOCK_C)
    total, squares = _totals(sums, channel, parts, C)
    mean_from_origin = total / rows
    mean = _origin(x, channel, rows, C) + mean_from_origin
    variance = squares / rows - mean_from_origin * mean_from_origin
    variance = tl.where(variance < 0, 0.0, variance)

    writes = (channel < C) & (part == 0)
    tl.store(statistics + channel, mean, mask=writes)
    tl.store(statistics + C + channel, variance, mask=writes)
    if running_mean is not None:
        _move_towards(running_mean + channel, mean, momentum, writes)
        unbiased = variance * rows / tl.maximum(rows - 1, 1)
        _move_towards(running_var + channel, unbiased, momentum, writes)
        counts = tl.program_id(0) == 0
        tl.store(batches, tl.load(batches, mask=counts) + 1, mask=counts)

    gain = load(weight + channel, channel < C) / tl.sqrt(variance + EPS)
    shift = load(bias + channel, channel < C)
    first = part * _BLOCK_R
    while first < rows:
        row, mask = _row_block(first, channel, rows, C)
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
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    C: tl.constexpr,
    GRAD_ROW_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    SUMMING: tl.constexpr,
) -> None:
    """With n the normalised x and z = n * weight + bias:

    grad_weight = sum(grad_z * n), grad_bias = sum(grad_z), and
    grad_x = weight / std * (grad_z - (grad_bias + n * grad_weight) / rows)
    """
    channel, part = program_tile(C, _BLOCK_C)
    mean = load(statistics + channel, channel < C)
    inverse_std = 1 / tl.sqrt(load(statistics + C + channel, channel < C, 1.0) + EPS)
    scale = load(weight + channel, channel < C)
    shift = load(bias + channel, channel < C)
    if SUMMING:
        weight_sum = tl.zeros((_BLOCK_R, _BLOCK_C), mean.dtype)
        bias_sum = tl.zeros_like(weight_sum)
    else:
        weight_sum, bias_sum = _totals(sums, channel, parts, C)
        tl.store(grad_weight + channel, weight_sum, mask=(channel < C) & (part == 0))
        tl.store(grad_bias + channel, bias_sum, mask=(channel < C) & (part == 0))
        weight_mean = weight_sum / rows
        bias_mean = bias_sum / rows

    first = part * _BLOCK_R
    while first < rows:
        row, mask = _row_block(first, channel, rows, C)
        normal = (load(x + row * C + channel, mask) - mean) * inverse_std
        z = normal * scale + shift
        gate = tl.sigmoid(z)
        grad_z = load(grad + row * GRAD_ROW_STRIDE + channel, mask) * gate * (1 + z * (1 - gate))
        if SUMMING:
            weight_sum += grad_z * normal
            bias_sum += grad_z
        else:
            result = scale * inverse_std * (grad_z - bias_mean - normal * weight_mean)
            tl.store(grad_x + row * C + channel, result, mask=mask)
        first += parts * _BLOCK_R
    if SUMMING:
        _store_sums(sums + part * 2 * C, weight_sum, bias_sum, channel, C)


def _plan(statistics: Tensor, rows: int, channels: int) -> tuple[int, int, Tensor]:
    """The number of programs, the number of parts, and room for the partial sums."""
    parts = min(-(-rows // _BLOCK_R.value), _PARTS.value)  # triton.cdiv costs microseconds
    sums = torch.empty((parts, 2, channels), dtype=statistics.dtype, device=statistics.device)
    return parts * -(-channels // _BLOCK_C.value), parts, sums


def batch_norm_silu(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    momentum: float,
    eps: float,
) -> None:
    """The contract is that of its namesake in kernels/cpu/layers/norm.h."""
    channels = x.shape[1]
    rows = x.numel() // channels
    programs, parts, sums = _plan(statistics, rows, channels)
    relaunch(
        _moments_kernel, programs, sums=sums, x=x, rows=rows, parts=parts, C=channels, num_warps=8
    )
    relaunch(
        _apply_kernel,
        programs,
        sums=sums,
        x=x,
        weight=weight,
        bias=bias,
        running_mean=running_mean,
        running_var=running_var,
        batches=batches,
        out=out,
        statistics=statistics,
        rows=rows,
        parts=parts,
        momentum=momentum,
        C=channels,
        EPS=eps,
        num_warps=8,
    )


def batch_norm_silu_backward(
    *,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_row_stride: int,
    eps: float,
) -> None:
    """The contract is that of its namesake in kernels/cpu/layers/norm.h."""
    channels = x.shape[1]
    rows = x.numel() // channels
    programs, parts, sums = _plan(statistics, rows, channels)
    for summing in (True, False):
        relaunch(
            _backward_kernel,
            programs,
            sums=sums,
            grad=grad,
            x=x,
            weight=weight,
            bias=bias,
            statistics=statistics,
            grad_x=grad_x,
            grad_weight=grad_weight,
            grad_bias=grad_bias,
            rows=rows,
            parts=parts,
            C=channels,
            GRAD_ROW_STRIDE=grad_row_stride,
            EPS=eps,
            SUMMING=summing,
            num_warps=8,
        )
