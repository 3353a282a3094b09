"""From a listing's entries to frames that can be trained on and scored."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import cv2
import numpy as np

from ivyolo.data.catalogue import Entry
from ivyolo.data.classes import DROPPED, IGNORED, Classes
from ivyolo.data.dataset import NO_AREA, OUTSIDE, REPEATED, Frame, Skipped
from ivyolo.data.description import Conventions
from ivyolo.data.formats.annotation import LABEL, Annotation, Kind
from ivyolo.data.label_sizes import SizedEntry, fit_to_images
from ivyolo.data.pairing import CAMERAS, key_of
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.files import looks_readable, read_size
from ivyolo.imaging.images import Size
from ivyolo.imaging.registration import Registration, WrongSizeError
from ivyolo.model.input_settings import Homography


@dataclass
class FrameBuilder:
    """Checks entries against their images' headers. All that it leaves out goes to ``skipped``."""

    rules: Conventions
    classes: Classes
    rotated: bool
    cameras: str = "both"
    homography: Homography | None = None
    skipped: list[Skipped] = field(default_factory=list)

    def build(self, entries: Sequence[Entry]) -> list[Frame]:
        """The frames, in the order of their entries."""
        sized = []
        for entry in entries:
            try:
                sized.append(self._measure(entry))
            except WrongSizeError as error:
                self.skipped.append(Skipped("not of the homography's size", str(error)))
            except BrokenImageError as error:
                self.skipped.append(Skipped("broken image", str(error)))
        sized = fit_to_images(sized, self.rules, self.skipped)
        if not sized:
            return []

        records, labels, counts = self._usable_labels(sized)
        frames, start = [], 0
        for item, name, end in zip(
            sized, _distinct_names(sized), np.cumsum(counts).tolist(), strict=True
        ):
            pair, rows = item.entry.pair, item.entry.rows
            size = rows.size and (item.image_size or rows.size)
            annotation = Annotation(records[start:end], rows.relative, size, rows.image_id)
            frame_labels = labels[start:end]
            camera = item.labelled_camera
            frames.append(
                Frame(name, pair.visible, pair.infrared, annotation, frame_labels, camera)
            )
            start = end
        return frames

    def _measure(self, entry: Entry) -> SizedEntry:
        """Read the headers that matter, and do without a partner that is not needed."""
        pair, rows, camera = entry
        if rows.unknown_angle is not None and self.rules.rotated is not False:
            raise InputError(
                f"{rows.where(rows.unknown_angle)}: has an angle that its format does not define,"
                " so it could be degrees or radians. Export rotated boxes in a form that the manual"
                " lists, or write `rotated: false` in a YAML file to use the boxes as they stand"
            )
        paths = {c: path for c, path in zip(CAMERAS, pair[1:], strict=True) if path}
        sizes: dict[str, Size] = {}

        def size_of(camera: str) -> Size:
            if camera not in sizes:
                sizes[camera] = read_size(paths[camera])
            return sizes[camera]

        image_size = None
        if paths and rows.classes and not rows.relative:
            candidates = [camera] if camera in paths else list(paths)
            candidates.sort(key=lambda candidate: candidate != self.cameras)
            fitting = next((c for c in candidates if rows.size and size_of(c) == rows.size), None)
            image_size = size_of(fitting) if fitting else max(map(size_of, candidates))
            if fitting == self.cameras and self.homography is None:
                camera = fitting

        # With a homography, a visible image is brought into the infrared one's frame.
        if camera == self.cameras and not (camera == "visible" and self.homography):
            paths = {camera: paths[camera]}
            entry = entry._replace(pair=pair._replace(**{c: paths.get(c) for c in CAMERAS}))
        if self.homography and len(paths) == 2:
            margin = self.rules.margin
            inner = [margin.cut(size_of(c)) if margin else size_of(c) for c in CAMERAS]
            Registration.between(inner[0], inner[1], self.homography, pair.path)
        for unread in paths.keys() - sizes.keys():
            if not looks_readable(paths[unread]):
                raise BrokenImageError(f"{paths[unread]}: not an image")

        records = np.frombuffer(rows.values, LABEL)
        if (self.rotated and rows.outlines) or rows.size not in (None, image_size):
            records = records.copy()
        if self.rotated and rows.outlines:
            scale = (1, 1)
            if rows.relative and paths:
                scale = size_of(camera if camera and camera in paths else next(iter(paths)))
            for row, points in rows.outlines.items():
                records["corners"][row] = _smallest_rectangle(points, scale)
        return SizedEntry(entry, records, camera, image_size)

    def _usable_labels(
        self, sized: Sequence[SizedEntry]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The records and classes of all the frames' labels, and how many each frame has."""
        all_rows = [item.entry.rows for item in sized]
        counts = np.array([len(rows.classes) for rows in all_rows])
        owners = np.repeat(np.arange(len(sized)), counts)
        starts = np.cumsum(counts) - counts
        records = np.frombuffer(bytearray().join(item.records.data for item in sized), LABEL)
        labels = np.fromiter(chain.from_iterable(map(self.classes.positions, all_rows)), np.int64)
        limits = np.array([_limits(item) for item in sized])[owners]

        for rows in all_rows:
            self.skipped += [Skipped("label with no box", rows.where(p)) for p in rows.boxless]
        corners = records["corners"]
        faults = {
            "label of an unused class": labels == DROPPED,
            NO_AREA: _has_no_area(corners),
            OUTSIDE: _is_outside(corners, limits),
            REPEATED: _repeats(owners, labels, records) & (labels != IGNORED),
        }
        kept = np.ones(len(labels), bool)
        for kind, faulty in faults.items():
            for index in np.flatnonzero(faulty & kept).tolist():
                rows, row = all_rows[owners[index]], index - starts[owners[index]]
                detail = f"{rows.where(rows.places[row])}: {rows.classes[row]}"
                self.skipped.append(Skipped(kind, detail))
            kept &= ~faulty

        several_classes = len(self.classes.names) > 1
        records["kind"][labels == IGNORED] = Kind.DONT_CARE if several_classes else Kind.REGION
        kept_counts = np.bincount(owners[kept], minlength=len(sized))
        return records if kept.all() else records[kept], labels[kept].clip(0), kept_counts


def _limits(item: SizedEntry) -> tuple[float, float]:
    """The right and bottom edges of an entry's image, in its labels' coordinates."""
    return (1, 1) if item.entry.rows.relative else item.image_size or (np.inf, np.inf)


def _smallest_rectangle(points: Sequence[float], scale: Size) -> np.ndarray:
    """The corners of the smallest rectangle round a polygon, once it is scaled to pixels."""
    pixels = np.reshape(points, (-1, 2)) * scale
    return cv2.boxPoints(cv2.minAreaRect(pixels.astype(np.float32))) / np.array(scale)


def _has_no_area(corners: np.ndarray) -> np.ndarray:
    """Whether all four points lie on a line, in whatever order they come."""
    x, y = (corners[:, 1:, axis] - corners[:, :1, axis] for axis in range(2))
    flat = np.ones(len(corners), bool)
    for first, second in ((0, 1), (0, 2), (1, 2)):
        flat &= x[:, first] * y[:, second] == x[:, second] * y[:, first]
    return flat


def _is_outside(corners: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Whether all four points lie beyond one edge of an image whose size is known."""
    by_corner = corners.transpose(1, 0, 2)
    low, high = np.minimum.reduce(list(by_corner)), np.maximum.reduce(list(by_corner))
    return (((high <= 0) | (low >= limits)) & np.isfinite(limits)).any(axis=1)


def _repeats(owners: np.ndarray, labels: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Whether an earlier label of the frame has the same class, kind and corners, in any order."""
    points = np.sort(records["corners"][..., 0] + 1j * records["corners"][..., 1], axis=1)
    keys = np.column_stack((owners, labels, records["kind"], points.real, points.imag))
    _, firsts = np.unique(keys.view(f"V{keys.shape[1] * keys.itemsize}"), return_index=True)
    repeated = np.ones(len(labels), bool)
    repeated[firsts] = False
    return repeated


def _distinct_names(sized: Sequence[SizedEntry]) -> list[str]:
    """Frames from different folders may share a name. Those are named by their paths instead."""
    pairs = [item.entry.pair for item in sized]
    keys = [key_of(pair.name) for pair in pairs]
    counts = Counter(keys)
    if len(counts) == len(pairs) or not (pairs[0].visible or pairs[0].infrared):
        return [pair.name for pair in pairs]
    common = os.path.commonpath([pair.path for pair in pairs])
    return [
        pair.name if counts[key] == 1 else os.path.relpath(pair.path, common).rpartition(".")[0]
        for pair, key in zip(pairs, keys, strict=True)
    ]
