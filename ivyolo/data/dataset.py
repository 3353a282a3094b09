"""A list of frames, and how each becomes a registered pair with its boxes."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivyolo import boxes
from ivyolo.data.formats.annotation import Annotation, Kind
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.images import Size, as_infrared, as_visible, read_size, size_of
from ivyolo.imaging.registration import Registration

log = logging.getLogger(__name__)
_NAMED_IN_A_WARNING = 5


class Skipped(NamedTuple):
    """Something that was left out: what it is in a few words, and a line that names it."""

    kind: str
    detail: str


def report(skipped: Sequence[Skipped]) -> None:
    """Log one warning for each kind."""
    for kind in dict.fromkeys(item.kind for item in skipped):
        details = [item.detail for item in skipped if item.kind == kind]
        named = "; ".join(details[:_NAMED_IN_A_WARNING])
        more = "; `ivyolo check-data` lists all" if len(details) > _NAMED_IN_A_WARNING else ""
        log.warning("Left out %d (%s): %s%s", len(details), kind, named, more)


def class_key(name: str) -> str:
    """Class names are equal whatever their letter case, and however their words are joined."""
    return re.sub(r"[\s_-]+", " ", name.strip().casefold())


class Margin(NamedTuple):
    """Images of exactly ``size`` have a border of ``width`` pixels, which is cut off."""

    size: Size
    width: int


@dataclass(frozen=True)
class Frame:
    name: str
    visible: str | None  # both paths are None where only labels were opened
    infrared: str | None
    annotation: Annotation
    labels: np.ndarray  # for each row of the annotation, a position in the dataset's names
    labelled_camera: str | None = None


@dataclass(frozen=True)
class Sample:
    """One registered pair. Boxes are in the pixels that its two images share."""

    name: str
    visible: np.ndarray  # [H, W, 3] uint8 RGB
    infrared: np.ndarray  # [H, W] uint8
    boxes: Tensor  # [N, 5] float32
    labels: Tensor  # [N] int64
    ignore: Tensor  # [N] bool: regions and difficult boxes, neither learned nor scored


@dataclass(frozen=True)
class PairedDataset:
    """One split of a data set. Indexing reads a :class:`Sample`."""

    frames: Sequence[Frame] = field(repr=False)
    names: list[str]
    rotated: bool
    origin: str  # the layout, and where the split came from
    skipped: Sequence[Skipped] = field(default=(), repr=False)
    homography: np.ndarray | None = None
    margin: Margin | None = None
    category_ids: Mapping[str, int] | None = None  # COCO's ids, as text, to positions in names

    def __len__(self) -> int:
        return len(self.frames)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        frame = self.frames[index]
        visible, infrared, corners = self.read(frame)
        ignore = torch.from_numpy(frame.annotation.kinds != Kind.OBJECT)
        found = boxes.enclose(torch.from_numpy(corners), self.rotated).float()
        return Sample(frame.name, visible, infrared, found, torch.tensor(frame.labels), ignore)

    @property
    def fingerprint(self) -> str:
        """A hash of the classes, the frames' names and their labels."""
        digest = hashlib.sha256(repr(self.names).encode())
        for frame in self.frames:
            digest.update(repr(frame.name).encode())
            digest.update(frame.annotation.table.tobytes() + frame.labels.tobytes())
        return digest.hexdigest()

    def examples(self, count: int) -> list[Sample]:
        """Up to ``count`` readable pairs, from all over the split."""
        step = max(1, len(self) // count)
        samples: list[Sample] = []
        for index in (i for first in range(step) for i in range(first, len(self), step)):
            with contextlib.suppress(BrokenImageError):
                samples.append(self[index])
            if len(samples) == count:
                break
        if not samples:
            raise InputError(
                f"{self.frames[0].visible}: neither its pair nor any other can be read"
            )
        return samples

    def read(self, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A frame's registered images, and its labels' corners ``[N, 4, 2]`` in them."""
        if frame.visible is None or frame.infrared is None:
            raise InputError(f"{frame.name}: has labels but no images")
        visible, infrared = as_visible(frame.visible), as_infrared(frame.infrared)
        registration, corners = self._place(frame, size_of(visible), size_of(infrared))
        return *registration.align(self._crop(visible), self._crop(infrared)), corners

    def corners(self, frame: Frame) -> np.ndarray:
        """The corners that ``read`` gives, from the images' headers or with no images at all."""
        if frame.visible is not None and frame.infrared is not None:
            return self._place(frame, read_size(frame.visible), read_size(frame.infrared))[1]
        if frame.annotation.relative and len(frame.labels):
            raise InputError(f"{frame.name}: YOLO labels are fractions, so they need their images")
        return frame.annotation.corners

    def _border(self, size: Size) -> int:
        return self.margin.width if self.margin and size == self.margin.size else 0

    def _crop(self, image: np.ndarray) -> np.ndarray:
        border = self._border(size_of(image))
        return np.ascontiguousarray(image[border:-border, border:-border]) if border else image

    def _place(self, frame: Frame, *sizes: Size) -> tuple[Registration, np.ndarray]:
        inner = [(w - 2 * self._border((w, h)), h - 2 * self._border((w, h))) for w, h in sizes]
        registration = Registration.between(inner[0], inner[1], self.homography, frame.visible)
        annotation = frame.annotation
        if not len(frame.labels):
            return registration, annotation.corners

        camera = self._labelled_camera(frame, sizes)
        size, corners = sizes[camera], annotation.corners
        if annotation.relative:
            corners = corners * size
        corners = corners - self._border(size)
        matrix = (registration.from_visible, registration.from_infrared)[camera]
        if not np.array_equal(matrix, np.eye(3)):
            corners = boxes.project(torch.from_numpy(corners), torch.from_numpy(matrix)).numpy()
        return registration, corners

    def _labelled_camera(self, frame: Frame, sizes: Sequence[Size]) -> int:
        if frame.labelled_camera:
            return ("visible", "infrared").index(frame.labelled_camera)
        if sizes[0] != sizes[1] and frame.annotation.size in sizes:
            return sizes.index(frame.annotation.size)
        if self.homography is None and (frame.annotation.relative or sizes[0] == sizes[1]):
            return 0
        raise InputError(
            f"{frame.visible}: the two images' pixels differ, and nothing tells which the labels"
            " were drawn on. Write `labels_from: visible` or `labels_from: infrared` in a YAML file"
        )
