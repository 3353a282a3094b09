"""Drawing a batch of training images from their samples, in one pass on the CPU."""

import torch
from torch import Tensor

from ivyolo.ops import _checks, _native
from ivyolo.ops._backend import use_cpu_kernel
from ivyolo.ops._registry import register
from ivyolo.ops.reference import mosaics as reference

_FLOAT32 = frozenset({torch.float32})


def render_mosaics(
    atlas: Tensor, colours: Tensor, warps: Tensor, quadrants: Tensor, height: int, width: int
) -> Tensor:
    """Recolour the samples, and warp up to four of them into each image ``[B, C, height, width]``.

    ``atlas`` ``[C, B, h, w]`` holds the samples' bytes, each inside a blank border of one pixel.
    ``colours`` ``[B, C, C + 1]`` maps a sample's channels affinely, and the result is cut to 0..1.
    Pixel p of an image shows the point ``warps[i] @ (p, 1)`` of its mosaic, by bilinear blending.
    The mosaic's samples meet at the origin, and ``quadrants`` ``[B, 4, 3]`` gives for each, row by
    row, the x and y of its top left corner and its index. There is no gradient.
    """
    run = _op if use_cpu_kernel(atlas) else reference.render_mosaics
    return run(atlas, colours, warps, quadrants, height, width)


def _allocate(
    atlas: Tensor, colours: Tensor, warps: Tensor, quadrants: Tensor, height: int, width: int
) -> Tensor:
    _checks.on_cpu("atlas", atlas, frozenset({torch.uint8}))
    if atlas.dim() != 4 or not 1 <= len(atlas) <= 4:
        raise ValueError(f"atlas has shape {list(atlas.shape)}, but must have [1 to 4, B, h, w]")
    channels, count, *sides = atlas.shape
    if min(sides) < 2 or max(*sides, height, width) > _checks.LARGEST_SIDE:
        raise ValueError(
            f"a sample's sides must be 2 or more, and none over {_checks.LARGEST_SIDE}"
        )
    _checks.tensor("colours", colours, atlas, (count, channels, channels + 1), _FLOAT32)
    _checks.tensor("warps", warps, atlas, (count, 2, 3), _FLOAT32)
    _checks.tensor("quadrants", quadrants, atlas, (count, 4, 3), _FLOAT32)
    return warps.new_empty((count, channels, height, width))


def _render(
    atlas: Tensor, colours: Tensor, warps: Tensor, quadrants: Tensor, height: int, width: int
) -> Tensor:
    out = _allocate(atlas, colours, warps, quadrants, height, width)
    _native.load("cpu").render_mosaics(
        atlas=atlas.contiguous(),
        colours=colours.contiguous(),
        warps=warps.contiguous(),
        quadrants=quadrants.contiguous(),
        out=out,
    )
    return out


_op = register(
    "_render_mosaics(Tensor atlas, Tensor colours, Tensor warps, Tensor quadrants, int height,"
    " int width) -> Tensor",
    kernel=_render,
    fake=_allocate,
)
