"""The training split, decoded and at the network's scale."""

import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import cv2
import numpy as np
import torch

from ivyolo import boxes as geometry
from ivyolo._support.prefetch import prefetch
from ivyolo._support.resources import cores_per_process
from ivyolo.data.dataset import PairedDataset, Skipped
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.images import Size, size_of
from ivyolo.imaging.preparation import BLANK, pack, padded, resize
from ivyolo.inference.tiling import tile_grid
from ivyolo.training.render import CAMERA_CHANNELS
from ivyolo.training.targets import crop_targets


class TrainSample(NamedTuple):
    """A frame resized to the image size, or one tile of a frame."""

    pixels: np.ndarray  # [C, h, w] uint8: the channels of the cameras that are used
    boxes: np.ndarray  # [N, 5]
    labels: np.ndarray  # [N], and -1 for an ignore region

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[1]


class TrainSamples:
    """The samples of a split's readable frames: one a frame, or with ``tile`` one a tile.

    Every frame is read once at the start, so that a broken one cannot stop a run hours in. Up to
    ``cache_bytes`` of pixels stay in memory. Beyond that a frame is decoded again each time,
    and tiles, which would each need their whole frame decoded, wait in a temporary file.
    """

    def __init__(
        self,
        dataset: PairedDataset,
        image_size: int,
        cache_bytes: float,
        tile: bool = False,
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        self.dataset, self._image_size, self._tile = dataset, image_size, tile
        self._cache_bytes_left = cache_bytes
        self._tile_file: IO[bytes] | None = None
        # A sample's pixels, or else the index of its frame, or its place in the file of tiles.
        self._pixels: list[np.ndarray | int] = []
        self._shapes: list[tuple[int, ...]] = []
        self.names: list[str] = []  # of each sample's frame
        self.boxes: list[np.ndarray] = []
        self.labels: list[np.ndarray] = []
        self.skipped: list[Skipped] = []

        source_sizes: Counter[Size] = Counter()
        results = prefetch(self._read_frame, range(len(dataset)), depth=cores_per_process())
        for frame_index, result in enumerate(results):
            advance()
            if isinstance(result, Skipped):
                self.skipped.append(result)
                continue
            source_size, samples = result
            source_sizes[source_size] += 1
            for sample in samples:
                self._add(sample, frame_index)
        if not self._pixels:
            raise InputError(f"no training image can be read: {self.skipped[0].detail}")

        sizes = np.array(self._shapes)[:, :0:-1]
        self.largest: Size = tuple(sizes.max(axis=0).tolist())
        # The canvas holds nine samples in ten whole, so that a few odd ones do not pad all others.
        width, height = np.quantile(sizes, 0.9, axis=0, method="higher").tolist()
        self.canvas: Size = padded(width), padded(height)
        # The commonest size of what was resized to the image size. A tile is not resized.
        self.source_size: Size = (
            (image_size, image_size) if tile else source_sizes.most_common(1)[0][0]
        )

    def __len__(self) -> int:
        return len(self._pixels)

    def __getitem__(self, index: int) -> TrainSample:
        pixels, shape = self._pixels[index], self._shapes[index]
        if isinstance(pixels, int) and self._tile_file:
            content = os.pread(self._tile_file.fileno(), int(np.prod(shape)), pixels)
            pixels = np.frombuffer(content, np.uint8).reshape(shape)
        elif isinstance(pixels, int):
            frame = self.dataset.frames[pixels]
            pixels = self._resized(pack(*self.dataset.images(frame)))
            if pixels.shape != shape:
                raise InputError(f"{frame.path}: has changed since this run began")
        return TrainSample(pixels, self.boxes[index], self.labels[index])

    def object_boxes(self) -> np.ndarray:
        """``[N, 5]``: the boxes of all samples, without the ignore regions."""
        return np.concatenate(self.boxes)[np.concatenate(self.labels) >= 0]

    def packed_examples(self, count: int) -> Iterator[np.ndarray]:
        """Up to ``count`` evenly spread samples as ``[h, w, 4]``, with an unused camera blank."""
        for index in np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int):
            pixels = self[index].pixels
            packed = np.full((*pixels.shape[1:], 4), BLANK, np.uint8)
            packed[..., CAMERA_CHANNELS[self.dataset.cameras]] = pixels.transpose(1, 2, 0)
            yield packed

    def _add(self, sample: TrainSample, frame_index: int) -> None:
        self._cache_bytes_left -= sample.pixels.nbytes
        if self._cache_bytes_left >= 0:
            self._pixels.append(sample.pixels)
        else:
            self._pixels.append(self._write_tile(sample.pixels) if self._tile else frame_index)
        self._shapes.append(sample.pixels.shape)
        self.names.append(self.dataset.frames[frame_index].name)
        self.boxes.append(sample.boxes)
        self.labels.append(sample.labels)

    def _write_tile(self, pixels: np.ndarray) -> int:
        if self._tile_file is None:
            self._tile_file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._tile_file.close)
        offset = self._tile_file.tell()
        try:
            self._tile_file.write(pixels.data)
            self._tile_file.flush()
        except OSError as error:
            advice = f"{error.strerror}; set TMPDIR to a disk with room for the tiles"
            raise OSError(error.errno, advice, tempfile.gettempdir()) from None
        return offset

    def _read_frame(self, index: int) -> tuple[Size, list[TrainSample]] | Skipped:
        try:
            source = self.dataset[index]
        except BrokenImageError as error:
            return Skipped("broken image", str(error))
        packed = pack(source.visible, source.infrared)
        width, height = size_of(packed)
        labels = source.labels.where(~source.ignore, -1).numpy()
        if self._tile:
            return (width, height), self._tiles(packed, source.boxes.numpy(), labels)
        pixels = self._resized(packed)
        boxes = geometry.rescale(source.boxes, pixels.shape[2] / width, pixels.shape[1] / height)
        return (width, height), [TrainSample(pixels, boxes.numpy(), labels)]

    def _tiles(
        self, packed: np.ndarray, boxes: np.ndarray, labels: np.ndarray
    ) -> list[TrainSample]:
        tiles = []
        for left, top, right, bottom in tile_grid(size_of(packed), self._image_size).tolist():
            moved, size = boxes - (left, top, 0, 0, 0), (right - left, bottom - top)
            own_boxes, own_labels, _ = crop_targets(moved, labels, size, self.dataset.rotated)
            pixels = self._planes(packed[top:bottom, left:right])
            tiles.append(TrainSample(pixels, own_boxes, own_labels))
        return tiles

    def _resized(self, packed: np.ndarray) -> np.ndarray:
        if max(size_of(packed)) != self._image_size:
            resized = resize(torch.from_numpy(packed)[None], self._image_size)
            packed = resized[0].permute(1, 2, 0).numpy()
        return self._planes(packed)

    def _planes(self, packed: np.ndarray) -> np.ndarray:
        """``[h, w, 4]`` as ``[C, h, w]``. OpenCV does this several times as fast as NumPy."""
        planes = np.empty((4, *packed.shape[:2]), np.uint8)
        cv2.split(packed, list(planes))
        cameras = self.dataset.cameras
        return planes if cameras == "both" else planes[CAMERA_CHANNELS[cameras]].copy()
