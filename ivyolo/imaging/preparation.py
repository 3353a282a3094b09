"""From a registered pair to the network's input. Training, prediction and export all use this."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.imaging.images import Size
from ivyolo.model.input_settings import MULTIPLE

BLANK = 114  # the level of padding, and of a camera that is absent


def pack(visible: np.ndarray | None, infrared: np.ndarray | None) -> np.ndarray:
    """Height x width x (R, G, B, infrared). One of the two may be absent."""
    if visible is None:
        assert infrared is not None
        packed: np.ndarray = np.full((*infrared.shape, 4), BLANK, np.uint8)
    else:
        packed = cv2.cvtColor(visible, cv2.COLOR_RGB2RGBA)
    if infrared is None:
        infrared = np.full(packed.shape[:2], BLANK, np.uint8)
    cv2.insertChannel(infrared, packed, 3)
    return packed


def fitted(size: Size, image_size: int) -> Size:
    """``size`` with its long side at ``image_size``."""
    width, height = (max(1, round(side * image_size / max(size))) for side in size)
    return width, height


def padded(side: int) -> int:
    """``side`` rounded up to what the network's strides divide."""
    return -(-side // MULTIPLE) * MULTIPLE


def resize(images: Tensor, image_size: int) -> Tensor:
    """Packed uint8 images ``[B, H, W, 4]`` as ``[B, 4, h, w]`` in 0..255, channels-last."""
    images = images.permute(0, 3, 1, 2)
    width, height = fitted((images.shape[3], images.shape[2]), image_size)
    if (height, width) == images.shape[2:]:
        return images
    if not images.is_cpu:  # only the CPU resizes bytes
        images = images.float()
    return functional.interpolate(images, (height, width), mode="bilinear", antialias=True)


def network_input(images: Tensor, image_size: int, dtype: torch.dtype) -> Tensor:
    """Packed images resized, padded on the right and below, and in 0..1: ``[B, 4, H, W]``."""
    images = resize(images, image_size)
    height, width = images.shape[2:]
    if height % MULTIPLE or width % MULTIPLE:
        gaps = 0, padded(width) - width, 0, padded(height) - height
        images = functional.pad(images, gaps, value=BLANK)
    return images.to(dtype, memory_format=torch.channels_last).div_(255)
