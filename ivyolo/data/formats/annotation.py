"""One image's labels: as a parser gathers them, and as a data set keeps them."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from ivyolo._support.rows import is_number, numbers
from ivyolo.errors import InputError

MOST_LABELS = 50_000

# One label. `area` is NaN unless the file states it.
LABEL = np.dtype([("corners", "f8", (4, 2)), ("kind", "f8"), ("occlusion", "f8"), ("area", "f8")])


class Kind(IntEnum):
    """What a label stands for. Only objects are learned and scored."""

    OBJECT = 0
    DIFFICULT = 1  # one object, which may be found or missed at no cost
    REGION = 2  # a crowd, or an area in which detections of its class do not count
    DONT_CARE = 3  # an area in which detections of any class do not count


@dataclass(frozen=True, slots=True)
class Annotation:
    """One image's labels, in the pixels of the image that they were drawn on."""

    records: np.ndarray  # of the type LABEL
    relative: bool = False  # whether coordinates are fractions of the image's sides
    size: tuple[int, int] | None = None  # the image's width and height, where the file states them
    image_id: int | str | None = None

    @property
    def corners(self) -> np.ndarray:
        """``[N, 4, 2]``."""
        return self.records["corners"]

    @property
    def kinds(self) -> np.ndarray:
        """Each label's :class:`Kind`."""
        return self.records["kind"]

    @property
    def occlusions(self) -> np.ndarray:
        """KAIST's levels: 0 for none, 1 for partial and 2 for heavy."""
        return self.records["occlusion"]

    @property
    def areas(self) -> np.ndarray:
        """The areas that the file states, and NaN for the others."""
        return self.records["area"]


@dataclass(slots=True)
class Rows:
    """What a parser gathers for one image. A class is a name, or a number in YOLO text.

    A ``place`` is the number of a label's line or element in its file, for messages.
    """

    path: str
    format: str | None = None
    unit: str = "line"  # what places count
    relative: bool = False
    size: tuple[int, int] | None = None
    image_id: int | str | None = None
    values: "array[float]" = field(default_factory=lambda: array("d"))  # LABEL records, flattened
    classes: list[str | int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    boxless: list[int] = field(default_factory=list)  # the places of labels with no box
    # By row: a polygon x1, y1, x2, ... that gives the rotated box of a label stored upright.
    outlines: dict[int, Sequence[float]] = field(default_factory=dict)
    rotated_boxes: int = 0
    quadrilaterals: int = 0  # polygons of four points, which may be meant as rotated boxes
    other_polygons: int = 0
    unknown_angle: int | None = None  # the place of an angle that its format does not define

    def where(self, place: int) -> str:
        """A label's place, as the start of a message."""
        return f"{self.path}, {self.unit} {place}"

    def numbers(self, place: int, fields: Sequence[Any]) -> list[float]:
        """The fields as finite numbers, or an error that names the place."""
        return numbers(fields, self.path, place, self.unit)

    def set_size(self, width: Any, height: Any) -> None:
        """Note the image size that the file states. Tools write 0 or nothing for an unknown one."""
        if is_number(width) and is_number(height) and min(float(width), float(height)) >= 1:
            self.size = round(float(width)), round(float(height))

    def add_upright(
        self,
        place: int,
        name: str | int,
        xyxy: Sequence[float],
        kind: int = Kind.OBJECT,
        *,
        degrees: float = 0,
        occlusion: float = 0,
        area: float = math.nan,
    ) -> None:
        """Add a box by its edges. ``degrees`` then turns it clockwise about its centre."""
        x0, y0, x1, y1 = xyxy
        if degrees % 360:
            box = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, math.radians(degrees)
            self.add_rotated(place, name, box, kind)
        elif x1 < x0 or y1 < y0:
            raise InputError(f"{self.where(place)}: the box has a negative width or height")
        else:
            self._add(place, name, [x0, y0, x1, y0, x1, y1, x0, y1, kind, occlusion, area])

    def add_rotated(
        self, place: int, name: str | int, box: Sequence[float], kind: int = Kind.OBJECT
    ) -> None:
        """Add a box (cx, cy, w, h, radians)."""
        cx, cy, w, h, angle = box
        if w < 0 or h < 0:
            raise InputError(f"{self.where(place)}: the box has a negative width or height")
        cos, sin = math.cos(angle), math.sin(angle)
        corners = []
        for x, y in ((-w / 2, -h / 2), (w / 2, -h / 2), (w / 2, h / 2), (-w / 2, h / 2)):
            corners += [cx + (x * cos - y * sin), cy + (x * sin + y * cos)]
        self.add_corners(place, name, corners, kind)

    def add_corners(
        self, place: int, name: str | int, corners: Sequence[float], kind: int = Kind.OBJECT
    ) -> None:
        """Add a rotated box by its corners x1, y1, ... x4, y4."""
        self.rotated_boxes += 1
        self._add(place, name, [*corners, kind, 0, math.nan])

    def add_polygon(
        self,
        place: int,
        name: str | int,
        points: Sequence[float],
        kind: int = Kind.OBJECT,
        xyxy: Sequence[float] | None = None,
    ) -> None:
        """Add a polygon x1, y1, x2, ... Its upright box is ``xyxy``, if the file gives that too."""
        if len(points) % 2:
            raise InputError(f"{self.where(place)}: the polygon has an x with no y")
        if len(points) == 8:
            self.quadrilaterals += 1
            self._add(place, name, [*points, kind, 0, math.nan])
        elif len(points) < 6:
            self.boxless.append(place)
        else:
            self.other_polygons += 1
            self.add_upright(place, name, xyxy or bounds_of(points), kind)
            self.set_outline(points)

    def set_outline(self, points: Sequence[float]) -> None:
        """Give the label that was added last a polygon, for use where boxes are rotated."""
        self.outlines[len(self.classes) - 1] = array("d", points)

    def _add(self, place: int, name: str | int, record: list[float]) -> None:
        if len(self.classes) == MOST_LABELS:
            raise InputError(f"{self.path}: more than the limit of {MOST_LABELS} labels an image")
        self.values.fromlist(record)
        self.classes.append(name)
        self.places.append(place)


@dataclass(frozen=True)
class LabelFile:
    """A file that labels many images."""

    images: list[tuple[str, Rows]]  # each image's file name, and its labels
    names: list[str]  # the classes that it lists
    category_ids: dict[str, str] = field(default_factory=dict)  # COCO's ids, as text, to names
    is_kaist: bool = False


def bounds_of(points: Sequence[float]) -> tuple[float, float, float, float]:
    """Left, top, right and bottom of the points x1, y1, x2, ..."""
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def is_true(flag: Any) -> bool:
    """Whether a flag is set. Files write flags as booleans, numbers or text."""
    if not isinstance(flag, str):
        return bool(flag)
    text = flag.strip().lower()
    if text in ("", "0"):
        return False
    return float(text) != 0 if is_number(text) else text in ("true", "yes")
