"""A list of frames, and how each becomes a registered pair with its boxes."""

import contextlib
import functools
import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivyolo import boxes
from ivyolo._support.prefetch import prefetch
from ivyolo.data import subsets
from ivyolo.data.formats.annotation import Annotation, Kind
from ivyolo.data.label_checks import NO_AREA, OUTSIDE, REPEATED
from ivyolo.data.pairing import CAMERAS, ImagePair
from ivyolo.data.subsets import Subset
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.files import read_size
from ivyolo.imaging.images import Size, as_infrared, as_visible, size_of
from ivyolo.imaging.registration import Registration
from ivyolo.model.input_settings import Homography, ThermalLevels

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
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).strip().casefold())


class Margin(NamedTuple):
    """Images of exactly ``size`` have a border of ``width`` pixels, which is cut off."""

    size: Size
    width: int

    @property
    def inner_size(self) -> Size:
        """The size of what is left."""
        return self.size[0] - 2 * self.width, self.size[1] - 2 * self.width

    def cut(self, size: Size) -> Size:
        """An image's size once any margin is cut off."""
        return self.inner_size if size == self.size else size


@dataclass(frozen=True, slots=True)
class Frame:
    """A pair's image files and labels. Both paths are None where only labels were opened."""

    name: str
    visible: str | None
    infrared: str | None
    annotation: Annotation
    labels: np.ndarray  # for each label, its class's position in the data set's names
    labelled_camera: str | None = None

    @property
    def pair(self) -> ImagePair:
        """Its name and its images."""
        return ImagePair(self.name, self.visible, self.infrared)

    @property
    def path(self) -> str:
        """Its first image's path, for messages."""
        return self.pair.path

    @property
    def paths(self) -> dict[str, str]:
        """The images that it has, by camera."""
        return self.pair.paths


@dataclass(frozen=True)
class Sample:
    """One registered pair. Boxes are in the pixels that its two images share.

    In a data set of one camera, the other's image is None.
    """

    name: str
    visible: np.ndarray | None  # [H, W, 3] uint8 RGB
    infrared: np.ndarray | None  # [H, W] uint8
    boxes: Tensor  # [N, 5] float32
    labels: Tensor  # [N] int64
    ignore: Tensor  # [N] bool: regions and difficult boxes, neither learned nor scored


@dataclass(frozen=True)
class Placement:
    """How the pixels of a frame's files relate to those of its sample."""

    size: Size  # the sample's
    labelled_camera: str
    from_file: Mapping[str, np.ndarray]  # by camera, a 3 x 3 map from the file to the sample


@dataclass(frozen=True)
class PairedDataset:
    """One split of a data set. Indexing reads a :class:`Sample`."""

    frames: Sequence[Frame] = field(repr=False)
    names: list[str]
    rotated: bool
    origin: str  # the layout, and where the split came from
    skipped: Sequence[Skipped] = field(default=(), repr=False)
    homography: Homography | None = None
    margin: Margin | None = None
    # The labels' numbers for their classes, as text, to positions in `names` or to -1.
    # None where those numbers are the positions.
    category_ids: Mapping[str, int] | None = None
    cameras: str = "both"
    thermal: ThermalLevels = field(default_factory=ThermalLevels)
    aliases: Mapping[str, str] = field(default_factory=dict)  # merged classes, as `class_key`s
    held_out: bool = False  # whether the split was made by us, and not by the data's owner
    notes: Sequence[str] = field(default=(), repr=False)  # what was done to labels to make them fit
    root: Path | None = None

    def __len__(self) -> int:
        return len(self.frames)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        frame = self.frames[index]
        visible, infrared, corners = self.read(frame)
        return Sample(
            name=frame.name,
            visible=visible,
            infrared=infrared,
            boxes=boxes.enclose(torch.from_numpy(corners), self.rotated).float(),
            labels=torch.tensor(frame.labels),
            ignore=torch.from_numpy(frame.annotation.kinds != Kind.OBJECT),
        )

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
            raise InputError(f"{self.frames[0].path}: neither its pair nor any other can be read")
        return samples

    def subset(self, subset: Subset) -> "PairedDataset":
        """The frames that glob patterns fit, or that text files list, as a data set.

        A pattern is tried on the frames' names, and failing that on their images' paths.
        """
        positions = subsets.select([frame.pair for frame in self.frames], self.root, subset)
        frames = [self.frames[position] for position in positions]
        origin = f"{self.origin}, a subset of {len(frames)} of its {len(self)} frames"
        return replace(self, frames=frames, origin=origin)

    def read(self, frame: Frame) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray]:
        """A frame's registered images, and its labels' corners ``[N, 4, 2]`` in them."""
        visible, infrared, sizes = self._read_images(frame)
        return visible, infrared, self._corners(frame, sizes)

    def images(self, frame: Frame) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The images that ``read`` gives, without the work on the labels."""
        visible, infrared, _ = self._read_images(frame)
        return visible, infrared

    def corners(self, frame: Frame) -> np.ndarray:
        """The corners that ``read`` gives, from the images' headers or with no images at all."""
        if frame.paths:
            return self._corners(frame, _header_sizes(frame))
        if frame.annotation.relative and len(frame.labels):
            raise InputError(f"{frame.name}: YOLO labels are fractions, so they need their images")
        return frame.annotation.corners

    def placement(self, frame: Frame) -> Placement | None:
        """From the images' headers. None where only labels were opened."""
        return self._placement(frame, _header_sizes(frame)) if frame.paths else None

    def _read_images(
        self, frame: Frame
    ) -> tuple[np.ndarray | None, np.ndarray | None, dict[str, Size]]:
        if not frame.paths:
            raise InputError(f"{frame.name}: has labels but no images")
        images, sizes = {}, {}
        for camera, path in frame.paths.items():
            if self.cameras not in ("both", camera):  # only there to place the labels
                sizes[camera] = read_size(path)
                continue
            image = as_visible(path) if camera == "visible" else as_infrared(path, self.thermal)
            sizes[camera] = size_of(image)
            if border := self._border(sizes[camera]):
                image = np.ascontiguousarray(image[border:-border, border:-border])
            images[camera] = image
        visible, infrared = images.get("visible"), images.get("infrared")
        if len(sizes) == 2:
            visible, infrared = self._registration(frame, sizes).align(visible, infrared)
        return visible, infrared, sizes

    def _border(self, size: Size) -> int:
        return self.margin.width if self.margin and size == self.margin.size else 0

    def _registration(self, frame: Frame, sizes: Mapping[str, Size]) -> Registration:
        inner = [self.margin.cut(size) if self.margin else size for size in sizes.values()]
        if len(inner) == 1:
            return Registration(inner[0], np.eye(3), np.eye(3))
        return Registration.between(inner[0], inner[1], self.homography, frame.path)

    def _placement(self, frame: Frame, sizes: Mapping[str, Size]) -> Placement:
        registration = self._registration(frame, sizes)
        matrices = {"visible": registration.from_visible, "infrared": registration.from_infrared}
        from_file = {}
        for camera, size in sizes.items():
            crop = np.eye(3)
            crop[:2, 2] -= self._border(size)
            from_file[camera] = matrices[camera] @ crop
        return Placement(registration.size, self._labelled_camera(frame, sizes), from_file)

    def _corners(self, frame: Frame, sizes: Mapping[str, Size]) -> np.ndarray:
        placement = self._placement(frame, sizes)
        corners = frame.annotation.corners.copy()
        if frame.annotation.relative:
            corners *= sizes[placement.labelled_camera]
        matrix = placement.from_file[placement.labelled_camera]
        if np.array_equal(matrix, np.eye(3)):
            return corners
        return boxes.project(torch.from_numpy(corners), torch.from_numpy(matrix)).numpy()

    def _labelled_camera(self, frame: Frame, sizes: Mapping[str, Size]) -> str:
        if len(sizes) == 1:
            return next(iter(sizes))
        if frame.labelled_camera:
            return frame.labelled_camera
        of_stated_size = [camera for camera in CAMERAS if sizes[camera] == frame.annotation.size]
        if len(of_stated_size) == 1:
            return of_stated_size[0]
        alike = frame.annotation.relative or sizes["visible"] == sizes["infrared"]
        unmoved = self.homography is None or (
            sizes["visible"] == sizes["infrared"] and np.array_equal(self.homography, np.eye(3))
        )
        if (alike and unmoved) or not len(frame.labels):
            return "visible"
        raise InputError(
            f"{frame.path}: the two images' pixels differ, and nothing tells which the labels"
            " were drawn on. Write `labels_from: visible` or `labels_from: infrared` in a YAML file"
        )

    @functools.cached_property
    def digests(self) -> list[dict[str, bytes]]:
        """For each frame, by camera, the SHA-256 of the image files that are used."""

        def of_frame(frame: Frame) -> dict[str, bytes]:
            used = {c: path for c, path in frame.paths.items() if self.cameras in ("both", c)}
            return {camera: _file_digest(path) for camera, path in used.items()}

        return list(prefetch(of_frame, self.frames, depth=64))

    @property
    def fingerprint(self) -> str:
        """A hash of the classes, the frames' names and their labels."""
        digest = hashlib.sha256(repr(self.names).encode())
        for frame in self.frames:
            digest.update(repr(frame.name).encode())
            digest.update(frame.annotation.records.tobytes() + frame.labels.tobytes())
        return digest.hexdigest()

    def record(self) -> dict[str, Any]:
        """What a run stores in order to notice, when it resumes, that the split has changed."""
        pixels = hashlib.sha256(b"".join(d for frame in self.digests for d in frame.values()))
        return {
            "hash": self.fingerprint,
            "pixels": pixels.hexdigest(),
            "cameras": self.cameras,
            "rotated": self.rotated,
            "homography": self.homography and self.homography.to_json(),
            "origin": self.origin,
            "frames": [frame.name for frame in self.frames],
        }

    def change_since(self, stored: Mapping[str, Any]) -> str | None:
        """How the split differs from a stored ``record``, in a few words, or None."""
        current = self.record()
        if stored["frames"] != current["frames"]:
            return "its frames have changed"
        # A format 1 run hashed its labels with the repeated and empty ones that we now leave out.
        reads_differently = "pixels" not in stored and any(
            item.kind in (NO_AREA, OUTSIDE, REPEATED) for item in self.skipped
        )
        if stored["hash"] != current["hash"] and not reads_differently:
            return "its labels or classes have changed"
        changes = {
            "cameras": "its cameras have changed",
            "rotated": "its kind of box has changed",
            "homography": "its homography has changed",
            "pixels": "its images have changed",
        }
        for key, change in changes.items():
            if key in stored and stored[key] != current[key]:
                return change
        return None


def _header_sizes(frame: Frame) -> dict[str, Size]:
    return {camera: read_size(path) for camera, path in frame.paths.items()}


def _file_digest(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise BrokenImageError(f"{path}: {error.strerror}") from None
