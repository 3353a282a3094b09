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
from ivyolo.data.dataset import Frame, Skipped
from ivyolo.data.description import Conventions
from ivyolo.data.formats.annotation import LABEL, Annotation, Kind
from ivyolo.data.label_checks import find_faults
from ivyolo.data.label_sizes import SizedEntry, fit_to_images
from ivyolo.data.pairing import CAMERAS, ImagePair, key_of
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
    notes: list[str] = field(default_factory=list)  # what was done to labels to make them fit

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
        sized = fit_to_images(sized, self.rules, self.skipped, self.notes)
        if not sized:
            return []

        records, labels, ends = self._usable_labels(sized)
        names = _distinct_names([item.pair for item in sized])
        frames, start = [], 0
        for item, name, end in zip(sized, names, ends, strict=True):
            rows = item.rows
            size = rows.size and (item.image_size or rows.size)
            frame = Frame(
                name=name,
                visible=item.pair.visible,
                infrared=item.pair.infrared,
                annotation=Annotation(records[start:end], rows.relative, size, rows.image_id),
                labels=labels[start:end],
                labelled_camera=item.labelled_camera,
            )
            frames.append(frame)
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
        headers = _Headers(pair.paths)
        image_size = None
        if rows.classes and not rows.relative and headers.paths:
            image_size, camera = self._labelled_image(headers, rows.size, camera)

        # With a homography, a visible image is brought into the infrared one's frame.
        if camera == self.cameras == "infrared":
            pair = pair._replace(visible=None)
        elif camera == self.cameras == "visible" and self.homography is None:
            pair = pair._replace(infrared=None)
        if self.homography and pair.visible and pair.infrared:
            visible, infrared = (self.rules.without_margin(headers[c]) for c in CAMERAS)
            Registration.between(visible, infrared, self.homography, pair.path)
        for used, path in pair.paths.items():
            if used not in headers and not looks_readable(path):
                raise BrokenImageError(f"{path}: not an image")

        item = SizedEntry(pair, rows, rows.values, camera, image_size)
        if self.rotated and rows.outlines:
            scale = headers.of_labelled(camera) if rows.relative and headers.paths else (1, 1)
            corners = item.editable_records()["corners"]
            for row, points in rows.outlines.items():
                corners[row] = _smallest_rectangle(points, scale)
        return item

    def _labelled_image(
        self, headers: "_Headers", stated_size: Size | None, camera: str | None
    ) -> tuple[Size, str | None]:
        """The size of the image that labels in pixels were drawn on, and its camera if known."""
        if camera in headers.paths:
            return headers[camera], camera
        alone = self.cameras in headers.paths and self.homography is None
        if alone and headers[self.cameras] == stated_size:
            return headers[self.cameras], self.cameras
        if stated_size and any(headers[candidate] == stated_size for candidate in headers.paths):
            return stated_size, camera
        return max(headers[candidate] for candidate in headers.paths), camera

    def _usable_labels(
        self, sized: Sequence[SizedEntry]
    ) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The records and classes of all the frames' labels, and where each frame's end."""
        all_rows = [item.rows for item in sized]
        counts = np.array([len(rows.classes) for rows in all_rows])
        frames = np.repeat(np.arange(len(sized)), counts)
        starts = np.cumsum(counts) - counts
        records = np.frombuffer(bytearray().join(item.values for item in sized), LABEL)
        labels = np.fromiter(chain.from_iterable(map(self.classes.positions, all_rows)), np.int64)
        limits = np.array([_limits(item) for item in sized])[frames]

        in_pixels = ~np.array([rows.relative for rows in all_rows])[frames]
        if in_pixels.any() and 0 < records["corners"][in_pixels].max() <= 1:
            raise InputError(
                f"{all_rows[frames[in_pixels][0]].path}: no box reaches past 1, so these seem to be"
                " fractions of the image's size, but this format's coordinates are pixels"
            )
        for rows in all_rows:
            self.skipped += [Skipped("label with no box", rows.where(p)) for p in rows.boxless]
        faults = {"label of an unused class": labels == DROPPED}
        faults |= find_faults(records, labels, frames, limits)
        kept = np.ones(len(labels), bool)
        for kind, faulty in faults.items():
            for index in np.flatnonzero(faulty & kept).tolist():
                rows, row = all_rows[frames[index]], index - starts[frames[index]]
                detail = f"{rows.where(rows.places[row])}: {rows.classes[row]}"
                self.skipped.append(Skipped(kind, detail))
            kept &= ~faulty

        several_classes = len(self.classes.names) > 1
        records["kind"][labels == IGNORED] = Kind.DONT_CARE if several_classes else Kind.REGION
        ends = np.bincount(frames[kept], minlength=len(sized)).cumsum().tolist()
        return records if kept.all() else records[kept], labels[kept].clip(0), ends


class _Headers(dict[str, Size]):
    """A frame's image sizes by camera, each read when it is first asked for."""

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths

    def __missing__(self, camera: str) -> Size:
        return self.setdefault(camera, read_size(self.paths[camera]))

    def of_labelled(self, camera: str | None) -> Size:
        return self[camera if camera in self.paths else next(iter(self.paths))]


def _limits(item: SizedEntry) -> tuple[float, float]:
    """The right and bottom edges of an entry's image, in its labels' coordinates."""
    return (1, 1) if item.rows.relative else item.image_size or (np.inf, np.inf)


def _smallest_rectangle(points: Sequence[float], scale: Size) -> np.ndarray:
    """The corners of the smallest rectangle round a polygon, once it is scaled to pixels."""
    pixels = np.reshape(points, (-1, 2)) * scale
    return cv2.boxPoints(cv2.minAreaRect(pixels.astype(np.float32))) / np.array(scale)


def _distinct_names(pairs: Sequence[ImagePair]) -> list[str]:
    """Frames from different folders may share a name. Those are named by their paths instead."""
    keys = [key_of(pair.name) for pair in pairs]
    counts = Counter(keys)
    if len(counts) == len(pairs) or not pairs[0].paths:
        return [pair.name for pair in pairs]
    common = os.path.commonpath([pair.path for pair in pairs])
    return [
        pair.name if counts[key] == 1 else os.path.relpath(pair.path, common).rpartition(".")[0]
        for pair, key in zip(pairs, keys, strict=True)
    ]
