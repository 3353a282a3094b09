"""The last 1x1 convolutions of the detection heads, in float32, fused with what follows them.

    scores = sigmoid(features @ weight + bias)
    side   = stride * sum(bin * softmax(features @ weight + bias)[bin]), for each of a box's sides

``features`` are the dense channels-last maps of all levels. Each level has four times the pixels of
the next, and the last has ``coarsest`` of them. Anchors run level by level.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ivyolo.ops._triton.common import launch, load, program_tile

_BLOCK_ANCHORS = tl.constexpr(64)
_BLOCK_CLASSES = tl.constexpr(16)
_BLOCK_BOXES = tl.constexpr(16)


@triton.jit
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """``x`` through those rows of ``weight`` and ``bias`` that the row vector ``output`` names."""
    channel = tl.arange(0, x.shape[1])[:, None]
    factors = load(weight + output * WIDTH + channel, mask & (channel < WIDTH))
    return tl.dot(x, factors, input_precision="ieee") + load(bias + output, mask)


@triton.jit(do_not_specialize=["coarsest", "anchor_count", "tiles_per_image"])
def _scores_kernel(
    out: tl.tensor,
    features: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    coarsest: tl.tensor,
    anchor_count: tl.tensor,
    tiles_per_image: tl.tensor,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    label, tile = program_tile(CLASSES, _BLOCK_CLASSES)
    image = tile // tiles_per_image
    tile = tile % tiles_per_image
    channel = tl.arange(0, BLOCK_W)[None, :]
    first_anchor = image * anchor_count
    for level in tl.static_range(len(features)):
        pixels = coarsest * 4 ** (len(features) - 1 - level)
        tiles = tl.cdiv(pixels, _BLOCK_ANCHORS)
        if (tile >= 0) & (tile < tiles):
            pixel = tile * _BLOCK_ANCHORS + tl.arange(0, _BLOCK_ANCHORS)[:, None]
            source = features[level] + (image * pixels + pixel) * WIDTH + channel
            x = load(source, (pixel < pixels) & (channel < WIDTH))
            logits = _linear(x, weight, bias, level * CLASSES + label, label < CLASSES, WIDTH)
            target = out + (first_anchor + pixel) * CLASSES + label
            tl.store(target, tl.sigmoid(logits), mask=(pixel < pixels) & (label < CLASSES))
        tile -= tiles
        first_anchor += pixels


@triton.jit
def _side(
    x: tl.tensor,
    level: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SIDE: tl.constexpr,
    LEVELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> tl.tensor:
    """The mean of one side's distribution over its bins, in strides."""
    bins: tl.constexpr = OUTPUTS // 4
    index = tl.arange(0, BLOCK_BINS)[None, :]
    logits = tl.zeros((_BLOCK_BOXES, BLOCK_BINS), tl.float32)
    for each_level in range(LEVELS):
        output = each_level * OUTPUTS + SIDE * bins + index
        of_level = _linear(x, weight, bias, output, index < bins, WIDTH)
        logits = tl.where(level == each_level, of_level, logits)
    logits = tl.where(index < bins, logits, -float("inf"))
    shares = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    return tl.sum(shares * index, axis=1, keep_dims=True) / tl.sum(shares, axis=1, keep_dims=True)


@triton.jit(do_not_specialize=["coarsest", "boxes_per_image", "box_count"])
def _decode_kernel(
    out: tl.tensor,
    features: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    anchors: tl.tensor,
    chosen: tl.tensor,
    coarsest: tl.tensor,
    boxes_per_image: tl.tensor,
    box_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    levels: tl.constexpr = len(features)
    box = tl.program_id(0).to(tl.int64) * _BLOCK_BOXES + tl.arange(0, _BLOCK_BOXES)[:, None]
    image = box // boxes_per_image
    anchor = tl.load(chosen + box, mask=box < box_count, other=-1)
    channel = tl.arange(0, BLOCK_W)[None, :]

    x = tl.zeros((_BLOCK_BOXES, BLOCK_W), tl.float32)
    level = tl.full((_BLOCK_BOXES, 1), -1, tl.int32)
    pixel = anchor
    for each_level in tl.static_range(levels):
        pixels = coarsest * 4 ** (levels - 1 - each_level)
        here = (pixel >= 0) & (pixel < pixels)
        source = features[each_level] + (image * pixels + pixel) * WIDTH + channel
        x += load(source, here & (channel < WIDTH))
        level = tl.where(here, each_level, level)
        pixel -= pixels
    is_anchor = level >= 0  # any other index reads nothing, and gives an empty box

    stride = load(anchors + anchor * 3 + 2, is_anchor)
    left = stride * _side(x, level, weight, bias, 0, levels, OUTPUTS, WIDTH, BLOCK_BINS)
    top = stride * _side(x, level, weight, bias, 1, levels, OUTPUTS, WIDTH, BLOCK_BINS)
    right = stride * _side(x, level, weight, bias, 2, levels, OUTPUTS, WIDTH, BLOCK_BINS)
    bottom = stride * _side(x, level, weight, bias, 3, levels, OUTPUTS, WIDTH, BLOCK_BINS)
    dx = (right - left) / 2
    dy = (bottom - top) / 2
    angle = tl.zeros_like(dx)
    if OUTPUTS % 4:  # the last output is the angle
        last = level * OUTPUTS + OUTPUTS - 1
        factors = load(weight + last * WIDTH + channel, is_anchor & (channel < WIDTH))
        angle = tl.sum(x * factors, axis=1, keep_dims=True) + load(bias + last, is_anchor)
        cos = tl.cos(angle)
        sin = tl.sin(angle)
        dx, dy = dx * cos - dy * sin, dx * sin + dy * cos

    out += box * 5
    tl.store(out, load(anchors + anchor * 3, is_anchor) + dx, mask=box < box_count)
    tl.store(out + 1, load(anchors + anchor * 3 + 1, is_anchor) + dy, mask=box < box_count)
    tl.store(out + 2, left + right, mask=box < box_count)
    tl.store(out + 3, top + bottom, mask=box < box_count)
    tl.store(out + 4, angle, mask=box < box_count)


def _block(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # tl.dot takes nothing smaller


def _pixels(x: Tensor) -> int:
    return x.shape[2] * x.shape[3]


def class_scores(*, features: Sequence[Tensor], weight: Tensor, bias: Tensor, out: Tensor) -> None:
    """Fill ``out`` ``[B, A, classes]``. ``weight`` is ``[levels, classes, width]``."""
    batch, anchor_count, classes = out.shape
    tiles_per_image = sum(triton.cdiv(_pixels(x), _BLOCK_ANCHORS.value) for x in features)
    launch(
        _scores_kernel,
        batch * tiles_per_image * triton.cdiv(classes, _BLOCK_CLASSES.value),
        out=out,
        features=tuple(features),
        weight=weight,
        bias=bias,
        coarsest=_pixels(features[-1]),
        anchor_count=anchor_count,
        tiles_per_image=tiles_per_image,
        CLASSES=classes,
        WIDTH=weight.shape[2],
        BLOCK_W=_block(weight.shape[2]),
        num_warps=4,
    )


def decode_boxes(
    *,
    features: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    anchors: Tensor,
    chosen: Tensor,
    out: Tensor,
) -> None:
    """Fill ``out`` ``[B, K, 5]``. ``weight`` is ``[levels, 4 * bins (+ 1), width]``."""
    _, outputs, width = weight.shape
    launch(
        _decode_kernel,
        triton.cdiv(chosen.numel(), _BLOCK_BOXES.value),
        out=out,
        features=tuple(features),
        weight=weight,
        bias=bias,
        anchors=anchors,
        chosen=chosen,
        coarsest=_pixels(features[-1]),
        boxes_per_image=chosen.shape[1],
        box_count=chosen.numel(),
        OUTPUTS=outputs,
        WIDTH=width,
        BLOCK_W=_block(width),
        BLOCK_BINS=_block(outputs // 4),
        num_warps=4,
        num_stages=1,
    )
