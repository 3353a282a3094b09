"""Drawing training images from their samples."""

import torch
from torch import Tensor
from torch.nn import functional


def render_mosaics(
    atlas: Tensor, colours: Tensor, warps: Tensor, quadrants: Tensor, height: int, width: int
) -> Tensor:
    """The contract is that of :func:`ivyolo.ops.mosaics.render_mosaics`."""
    channels, count, rows, columns = atlas.shape
    levels = atlas.flatten(2).transpose(0, 1).float()
    coloured = torch.empty_like(levels)  # laid out like the atlas
    torch.baddbmm(colours[..., -1:], colours[..., :-1] / 255, levels, out=coloured)
    atlas = coloured.clamp_(0, 1).transpose(0, 1).reshape(1, channels, count * rows, columns)

    xs, ys = (torch.arange(side, device=atlas.device) + 0.5 for side in (width, height))
    warp = warps[..., None, None]
    u, v = (warp[:, :, 0] * xs + (warp[:, :, 1] * ys[:, None] + warp[:, :, 2])).unbind(1)
    is_right, is_below = (u >= 0)[:, None], (v >= 0)[:, None]
    top_left, top_right, bottom_left, bottom_right = quadrants[..., None, None].unbind(1)
    above = torch.where(is_right, top_right, top_left)
    below = torch.where(is_right, bottom_right, bottom_left)
    left, top, sample = torch.where(is_below, below, above).unbind(1)
    # Whatever lies outside a sample is read from its blank border.
    x = (u - left).add_(1).clamp_(0.5, columns - 0.5)
    y = (v - top).add_(1).clamp_(0.5, rows - 0.5).add_(sample, alpha=rows)
    grid = torch.stack((x.mul_(2 / columns), y.mul_(2 / (count * rows))), dim=-1).sub_(1)
    return functional.grid_sample(atlas.expand(count, -1, -1, -1), grid, align_corners=False)
