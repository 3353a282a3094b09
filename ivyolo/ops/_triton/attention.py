"""Shuffle attention. With the mean and the variance taken over a channel's pixels,

    channel gate: out = x * sigmoid(weight * mean + bias)
    spatial gate: out = x * sigmoid(weight * (x - mean) / sqrt(variance + eps) + bias)

and output channel 2i + j is input channel j * C/2 + i.

Either gate is sigmoid(slope * (x - mean) + offset), with a slope of zero for the channel gate. A
program takes a block of output channels of one image through all their pixels. It reads them again
for each pass, from the cache. The shuffle only changes the addresses that it reads.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import element_offset, launch, load, program_tile


@triton.jit
def _read(
    x: tl.tensor, tile: tl.tuple, first: tl.tensor, C: tl.constexpr, CHANNELS_LAST: tl.constexpr
) -> tl.tuple:
    """A block of pixels of ``x`` in shuffled order, with its offsets in the output and its mask."""
    image, out_channel, half_channel, pixel_steps, pixels = tile
    pixel = first + pixel_steps
    if CHANNELS_LAST:
        # Two whole runs of channels, so that the loads are vectors.
        offsets = element_offset(image, half_channel, pixel, pixels, C, CHANNELS_LAST)
        mask = (half_channel < C // 2) & (pixel < pixels)
        values = tl.interleave(load(x + offsets, mask), load(x + offsets + C // 2, mask))
    else:
        offsets = element_offset(image, _source(out_channel, C), pixel, pixels, C, CHANNELS_LAST)
        values = load(x + offsets, (out_channel < C) & (pixel < pixels))
    shuffled = element_offset(image, out_channel, pixel, pixels, C, CHANNELS_LAST)
    return values, shuffled, (out_channel < C) & (pixel < pixels)


@triton.jit
def _write(
    x: tl.tensor,
    values: tl.tensor,
    tile: tl.tuple,
    first: tl.tensor,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    """The reverse of ``_read``."""
    image, out_channel, half_channel, pixel_steps, pixels = tile
    pixel = first + pixel_steps
    if CHANNELS_LAST:
        offsets = element_offset(image, half_channel, pixel, pixels, C, CHANNELS_LAST)
        mask = (half_channel < C // 2) & (pixel < pixels)
        low, high = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        tl.store(x + offsets, low, mask=mask)
        tl.store(x + offsets + C // 2, high, mask=mask)
    else:
        offsets = element_offset(image, _source(out_channel, C), pixel, pixels, C, CHANNELS_LAST)
        tl.store(x + offsets, values, mask=(out_channel < C) & (pixel < pixels))


@triton.jit
def _source(out_channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return out_channel % 2 * (C // 2) + out_channel // 2


@triton.jit
def _tile(
    pixels: tl.tensor, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tuple:
    """This program's image, its output channels, the input channels that they interleave (counted
    within one half), the steps of a block of pixels, and the number of pixels."""
    out_channel, image = program_tile(C, BLOCK_C)
    half_channel, _ = program_tile(C // 2, BLOCK_C // 2)
    return image, out_channel, half_channel, tl.arange(0, BLOCK_P)[:, None], pixels


@triton.jit
def _gates(
    x: tl.tensor,
    parameters: tl.tuple,
    tile: tl.tuple,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tuple:
    """Each channel's kind of gate, its weight, its statistics, and its slope and offset."""
    _image, out_channel, _half_channel, pixel_steps, pixels = tile
    channel_weight, channel_bias, spatial_weight, spatial_bias = parameters
    channel = _source(out_channel, C)
    spatial, index = channel // GATE_WIDTH % 2 == 1, channel % GATE_WIDTH
    weight = tl.where(spatial, tl.load(spatial_weight + index), tl.load(channel_weight + index))
    bias = tl.where(spatial, tl.load(spatial_bias + index), tl.load(channel_bias + index))

    # Welford's update in each lane, then one merge of the lanes.
    count = tl.zeros((BLOCK_P, 1), weight.dtype)
    means = tl.zeros((BLOCK_P, out_channel.shape[1]), weight.dtype)
    squares = tl.zeros_like(means)
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, _, mask = _read(x, tile, first, C, CHANNELS_LAST)
        count += (first + pixel_steps < pixels).to(weight.dtype)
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
    CHANNELS_LAST: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = _tile(pixels, C, BLOCK_P, BLOCK_C)
    _spatial, _weight, mean, _inverse_std, slope, offset = _gates(
        x, parameters, tile, C, CHANNELS_LAST, GATE_WIDTH, EPS, BLOCK_P
    )
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, shuffled, mask = _read(x, tile, first, C, CHANNELS_LAST)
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
    plane_grads: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    tile = _tile(pixels, C, BLOCK_P, BLOCK_C)
    spatial, weight, mean, inverse_std, slope, offset = _gates(
        x, parameters, tile, C, CHANNELS_LAST, GATE_WIDTH, EPS, BLOCK_P
    )
    offset_sums = tl.zeros((BLOCK_P, BLOCK_C), weight.dtype)
    slope_sums = tl.zeros_like(offset_sums)
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, shuffled, mask = _read(x, tile, first, C, CHANNELS_LAST)
        direct, grad_logit = _local_gradients(
            values, load(grad + shuffled, mask), mean, slope, offset
        )
        offset_sums += grad_logit
        slope_sums += grad_logit * (values - mean)
        first += BLOCK_P
    grad_offset = tl.sum(offset_sums, axis=0, keep_dims=True)
    grad_slope = tl.sum(slope_sums, axis=0, keep_dims=True)

    image, out_channel, _half_channel, _pixel_steps, _pixels = tile
    plane_grad = plane_grads + 2 * (image * C + _source(out_channel, C))
    grad_weight = tl.where(spatial, grad_slope * inverse_std, grad_offset * mean)
    tl.store(plane_grad, grad_weight, mask=out_channel < C)
    tl.store(plane_grad + 1, grad_offset, mask=out_channel < C)

    # The gradient that reaches x through its mean and its variance.
    constant = tl.where(spatial, -slope, weight) * grad_offset / pixels
    linear = -slope * inverse_std * inverse_std * grad_slope / pixels
    first = tl.zeros((), tl.int64)
    while first < pixels:
        values, shuffled, mask = _read(x, tile, first, C, CHANNELS_LAST)
        direct, grad_logit = _local_gradients(
            values, load(grad + shuffled, mask), mean, slope, offset
        )
        result = direct + slope * grad_logit + constant + linear * (values - mean)
        _write(grad_x, result, tile, first, C, CHANNELS_LAST)
        first += BLOCK_P


def _launch(
    kernel: triton.JITFunction,
    *,
    x: Tensor,
    parameters: Sequence[Tensor],
    channels_last: bool,
    eps: float,
    **tensors: Tensor,
) -> None:
    batch, channels, height, width = x.shape
    block_channels = 32 if channels_last else 2
    launch(
        kernel,
        batch * triton.cdiv(channels, block_channels) if height * width else 0,
        x=x,
        parameters=tuple(parameters),
        **tensors,
        pixels=height * width,
        C=channels,
        CHANNELS_LAST=channels_last,
        GATE_WIDTH=len(parameters[0]),
        EPS=eps,
        BLOCK_P=64 if channels_last else 256,
        BLOCK_C=block_channels,
        num_warps=8 if channels_last else 4,
    )


def shuffle_attention(
    *, x: Tensor, parameters: Sequence[Tensor], out: Tensor, channels_last: bool, eps: float
) -> None:
    _launch(
        _forward_kernel, x=x, parameters=parameters, out=out, channels_last=channels_last, eps=eps
    )


def shuffle_attention_backward(
    *,
    grad: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    grad_x: Tensor,
    plane_grads: Tensor,
    channels_last: bool,
    eps: float,
) -> None:
    _launch(
        _backward_kernel,
        grad=grad,
        x=x,
        parameters=parameters,
        grad_x=grad_x,
        plane_grads=plane_grads,
        channels_last=channels_last,
        eps=eps,
    )
