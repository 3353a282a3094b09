"""Shuffle attention.

Either kind of gate is sigmoid(slope * (x - mean) + offset), with a slope of zero for the channel
gate. A program takes a block of output channels of one image through all their pixels. It reads
them again for each pass, from the cache, and the shuffle is only a matter of where.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import launch, load, place, program_tile


@triton.jit
def _read(
    x: tl.tensor, tile: tl.tuple, first: tl.tensor, C: tl.constexpr, LAST: tl.constexpr
) -> tl.tuple:
    """A block of pixels of an unshuffled map, in the order of the output's channels."""
    image, out_channel, halves, steps, pixels = tile
    pixel = first + steps
    if LAST:
        # Two whole runs of channels, so that the loads are vectors.
        offsets = place(image, halves, pixel, pixels, C, LAST)
        mask = (halves < C // 2) & (pixel < pixels)
        values = tl.interleave(load(x + offsets, mask), load(x + offsets + C // 2, mask))
    else:
        offsets = place(image, _source(out_channel, C), pixel, pixels, C, LAST)
        values = load(x + offsets, (out_channel < C) & (pixel < pixels))
    shuffled = place(image, out_channel, pixel, pixels, C, LAST)
    return values, shuffled, (out_channel < C) & (pixel < pixels)


@triton.jit
def _write(
    x: tl.tensor,
    values: tl.tensor,
    tile: tl.tuple,
    first: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """The reverse of ``_read``."""
    image, out_channel, halves, steps, pixels = tile
    pixel = first + steps
    if LAST:
        offsets = place(image, halves, pixel, pixels, C, LAST)
        mask = (halves < C // 2) & (pixel < pixels)
        low, high = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        tl.store(x + offsets, low, mask=mask)
        tl.store(x + offsets + C // 2, high, mask=mask)
    else:
        offsets = place(image, _source(out_channel, C), pixel, pixels, C, LAST)
        tl.store(x + offsets, values, mask=(out_channel < C) & (pixel < pixels))


@triton.jit
def _source(out_channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return out_channel % 2 * (C // 2) + out_channel // 2


@triton.jit
def _tile(
    pixels: tl.tensor, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tuple:
    out_channel, image = program_tile(C, BLOCK_C)
    halves, _ = program_tile(C // 2, BLOCK_C // 2)
    return image, out_channel, halves, tl.arange(0, BLOCK_P)[:, None], pixels


@triton.jit
def _gates(
    x: tl.tensor,
    parameters: tl.tuple,
    tile: tl.tuple,
    C: tl.constexpr,
    LAST: tl.constexpr,
    K: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tuple:
    out_channel, pixels = tile[1], tile[4]
    channel = _source(out_channel, C)
    spatial, index = channel // K % 2 == 1, channel % K
    weight = tl.where(spatial, tl.load(parameters[2] + index), tl.load(parameters[0] + index))
    bias = tl.where(spatial, tl.load(parameters[3] + index), tl.load(parameters[1] + index))

    # Welford's update in each lane, then one merge of the lanes.
    count = tl.zeros((BLOCK_P, 1), weight.dtype)
    means = tl.zeros((BLOCK_P, out_channel.shape[1]), weight.dtype)
    squares = tl.zeros_like(means)
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, _, mask = _read(x, tile, first, C, LAST)
        count += (first + tile[3] < pixels).to(weight.dtype)
        change = tl.where(mask, values - means, 0.0)
        means += change * (1 / (first // BLOCK_P + 1).to(weight.dtype))
        squares += change * (values - means)
        first += BLOCK_P
    mean = tl.sum(count * means, axis=0, keep_dims=True) / pixels
    spread = squares + count * (means - mean) * (means - mean)
    variance = tl.sum(spread, axis=0, keep_dims=True) / pixels

    inverse_std = tl.where(spatial, 1 / tl.sqrt(variance + EPS), 0.0)
    offset = tl.where(spatial, bias, weight * mean + bias)
    return spatial, weight, mean, inverse_std, weight * inverse_std, offset


@triton.jit(do_not_specialize=["pixels"])
def _forward_kernel(
    x: tl.tensor,
    parameters: tl.tuple,
    out: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
    K: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = _tile(pixels, C, BLOCK_P, BLOCK_C)
    _spatial, _weight, mean, _inverse_std, slope, offset = _gates(
        x, parameters, tile, C, LAST, K, EPS, BLOCK_P
    )
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, shuffled, mask = _read(x, tile, first, C, LAST)
        tl.store(out + shuffled, values * tl.sigmoid(slope * (values - mean) + offset), mask=mask)
        first += BLOCK_P


@triton.jit
def _local_gradients(
    values: tl.tensor, upstream: tl.tensor, mean: tl.tensor, slope: tl.tensor, offset: tl.tensor
) -> tl.tuple:
    """The gradient through the gate's product, and the gradient of the gate's logit."""
    gate = tl.sigmoid(slope * (values - mean) + offset)
    return upstream * gate, upstream * gate * values * (1 - gate)


@triton.jit(do_not_specialize=["pixels"])
def _backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    parameters: tl.tuple,
    grad_x: tl.tensor,
    shares: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
    K: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = _tile(pixels, C, BLOCK_P, BLOCK_C)
    spatial, weight, mean, inverse_std, slope, offset = _gates(
        x, parameters, tile, C, LAST, K, EPS, BLOCK_P
    )
    offset_sums = tl.zeros((BLOCK_P, BLOCK_C), weight.dtype)
    slope_sums = tl.zeros_like(offset_sums)
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, shuffled, mask = _read(x, tile, first, C, LAST)
        direct, by_logit = _local_gradients(
            values, load(grad + shuffled, mask), mean, slope, offset
        )
        offset_sums += by_logit
        slope_sums += by_logit * (values - mean)
        first += BLOCK_P
    by_offset = tl.sum(offset_sums, axis=0, keep_dims=True)
    by_slope = tl.sum(slope_sums, axis=0, keep_dims=True)

    image, out_channel = tile[0], tile[1]
    own_shares = shares + 2 * (image * C + _source(out_channel, C))
    by_weight = tl.where(spatial, by_slope * inverse_std, by_offset * mean)
    tl.store(own_shares, by_weight, mask=out_channel < C)
    tl.store(own_shares + 1, by_offset, mask=out_channel < C)

    # What reaches x through its mean and its variance.
    constant = tl.where(spatial, -slope, weight) * by_offset / pixels
    linear = -slope * inverse_std * inverse_std * by_slope / pixels
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, shuffled, mask = _read(x, tile, first, C, LAST)
        direct, by_logit = _local_gradients(
            values, load(grad + shuffled, mask), mean, slope, offset
        )
        result = direct + slope * by_logit + constant + linear * (values - mean)
        _write(grad_x, result, tile, first, C, LAST)
        first += BLOCK_P


def _launch(kernel: triton.JITFunction, tensors: tuple[Any, ...], sizes: tuple[Any, ...]) -> None:
    batch, channels, pixels, channels_last, width, eps = sizes
    block_p, block_c, warps = (64, 32, 8) if channels_last else (256, 2, 4)
    launch(
        kernel,
        batch * triton.cdiv(channels, block_c) if pixels else 0,
        *tensors,
        *(pixels, channels, channels_last, width, eps, block_p, block_c),
        num_warps=warps,
    )


def shuffle_attention(x: Tensor, parameters: Sequence[Tensor], out: Tensor, *sizes: Any) -> None:
    """``sizes`` are batch, channels, pixels, channels-last, the parameters' length and eps."""
    _launch(_forward_kernel, (x, tuple(parameters), out), sizes)


def shuffle_attention_backward(
    grad: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    grad_x: Tensor,
    shares: Tensor,
    *sizes: Any,
) -> None:
    """``shares`` is [batch, channels, 2]: each plane's gradient of its weight and its bias."""
    _launch(_backward_kernel, (grad, x, tuple(parameters), grad_x, shares), sizes)
