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
from ivyolo.ops.mosaics import render_mosaics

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
    width, height = canvas
    images = render_mosaics(batch.atlas, batch.colours, batch.warps, batch.quadrants, height, width)
    channels = images.shape[1]
    if channels == 4:
        return images
    before, after = (3, 0) if channels == 1 else (0, 1)
    return functional.pad(images, (0, 0, 0, 0, before, after), value=BLANK / 255)
