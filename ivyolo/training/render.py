"""The device's half of augmentation: it moves and recolours the pixels.

A batch's samples are stacked into one tall image, the atlas. Each training image is drawn from up
to four of them in a single warp that both cameras share, so a mosaic needs no more decoding than a
plain image does.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.imaging.images import Size
from ivyolo.imaging.preparation import BLANK

# Which of (R, G, B, infrared) a network with these cameras reads.
CAMERA_CHANNELS = {"both": slice(0, 4), "visible": slice(0, 3), "infrared": slice(3, 4)}


class RawBatch(NamedTuple):
    """A batch whose boxes are final, and whose pixels have yet to be moved.

    Pixel p of a training image shows the point ``warp @ (p, 1)`` of its mosaic. The mosaic's four
    samples meet at the origin, so the signs of that point say in which quadrant it lies.
    """

    atlas: Tensor  # [C, B, h, w] uint8: each sample inside a blank border. C is 4, 3 or 1
    colours: Tensor  # [B, C, C + 1]: each sample's affine map of its channels
    warps: Tensor  # [B, 2, 3]
    quadrants: Tensor  # [B, 4, 3]: the x and y of a sample's top left corner, and its index
    boxes: Tensor  # [B, M, 5], padded with empty boxes
    labels: Tensor  # [B, M], and -1 for an ignore region

    def to(self, device: torch.device) -> "RawBatch":
        """On ``device``, without waiting for the copy."""
        return RawBatch._make(tensor.to(device, non_blocking=True) for tensor in self)


def render(batch: RawBatch, canvas: Size) -> Tensor:
    """The images ``[B, 4, H, W]`` in 0..1, on the batch's device. An unused camera is blank."""
    channels, count, height, width = batch.atlas.shape
    levels = batch.atlas.flatten(2).transpose(0, 1).float()
    coloured = torch.empty_like(levels)  # laid out like the atlas
    torch.baddbmm(batch.colours[..., -1:], batch.colours[..., :-1] / 255, levels, out=coloured)
    atlas = coloured.clamp_(0, 1).transpose(0, 1).reshape(1, channels, count * height, width)

    xs, ys = (torch.arange(side, device=atlas.device) + 0.5 for side in canvas)
    warp = batch.warps[..., None, None]
    u, v = (warp[:, :, 0] * xs + (warp[:, :, 1] * ys[:, None] + warp[:, :, 2])).unbind(1)
    is_right, is_below = (u >= 0)[:, None], (v >= 0)[:, None]
    top_left, top_right, bottom_left, bottom_right = batch.quadrants[..., None, None].unbind(1)
    above = torch.where(is_right, top_right, top_left)
    below = torch.where(is_right, bottom_right, bottom_left)
    left, top, sample = torch.where(is_below, below, above).unbind(1)
    # Whatever lies outside a sample is read from its blank border.
    x = (u - left).add_(1).clamp_(0.5, width - 0.5)
    y = (v - top).add_(1).clamp_(0.5, height - 0.5).add_(sample, alpha=height)
    grid = torch.stack((x.mul_(2 / width), y.mul_(2 / (count * height))), dim=-1).sub_(1)
    images = functional.grid_sample(atlas.expand(count, -1, -1, -1), grid, align_corners=False)
    if channels == 4:
        return images
    before, after = (3, 0) if channels == 1 else (0, 1)
    return functional.pad(images, (0, 0, 0, 0, before, after), value=BLANK / 255)
