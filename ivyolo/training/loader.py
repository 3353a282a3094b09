"""Decoded training images, and the order in which they come."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ivyolo import boxes as geometry
from ivyolo._support.prefetch import prefetch
from ivyolo.data.dataset import PairedDataset, Skipped
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.images import Size
from ivyolo.imaging.preparation import pack, padded, resize


class TrainSample(NamedTuple):
    pixels: np.ndarray  # [4, h, w] uint8, with its long side at the image size
    boxes: np.ndarray  # [N, 5]
    labels: np.ndarray  # [N], and -1 for an ignore region


class TrainSamples:
    """The readable frames of a split. They are kept decoded, up to ``budget`` bytes.

    Every frame is read once at the start, so that a broken one cannot stop a run hours in.
    """

    def __init__(
        self,
        dataset: PairedDataset,
        image_size: int,
        budget: float,
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        self._dataset, self._image_size = dataset, image_size
        self._cache: dict[int, TrainSample] = {}
        self.indices: list[int] = []
        self.skipped: list[Skipped] = []
        shapes = []
        for index, picture in enumerate(prefetch(self._try, range(len(dataset)), depth=32)):
            advance()
            if isinstance(picture, Skipped):
                self.skipped.append(picture)
                continue
            self.indices.append(index)
            shapes.append(picture.pixels.shape[1:])
            if (budget := budget - picture.pixels.nbytes) >= 0:
                self._cache[index] = picture
        if not self.indices:
            raise InputError(f"no training pair can be read: {self.skipped[0].detail}")
        # Batches are as large as nine pictures in ten, so that little of them is padding.
        height, width = np.quantile(shapes, 0.9, axis=0, method="higher").tolist()
        self.canvas: Size = padded(width), padded(height)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> TrainSample:
        index = self.indices[position]
        return self._cache.get(index) or self._read(index)

    def _try(self, index: int) -> TrainSample | Skipped:
        try:
            return self._read(index)
        except BrokenImageError as error:
            return Skipped("broken image", str(error))

    def _read(self, index: int) -> TrainSample:
        sample = self._dataset[index]
        packed = torch.from_numpy(pack(sample.visible, sample.infrared))
        pixels = resize(packed[None], self._image_size)[0].numpy().copy(order="C")
        boxes = geometry.rescale(
            sample.boxes, pixels.shape[2] / packed.shape[1], pixels.shape[1] / packed.shape[0]
        )
        return TrainSample(pixels, boxes.numpy(), sample.labels.where(~sample.ignore, -1).numpy())


def steps_in_epoch(pictures: int, batch_size: int) -> int:
    return -(-pictures // batch_size)


def epoch_order(pictures: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """``[steps, batch_size]``: every picture once, and a few again to fill the last step."""
    order = np.random.default_rng((seed, epoch)).permutation(pictures)
    return np.resize(order, (steps_in_epoch(pictures, batch_size), batch_size))
