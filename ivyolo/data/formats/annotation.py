"""One image's labels, as its file has them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from ivyolo.errors import InputError

MOST_LABELS = 50_000


class Kind(IntEnum):
    OBJECT = 0
    DIFFICULT = 1  # one object, neither learned nor scored
    REGION = 2  # a crowd or an area, within which nothing is learned or scored


@dataclass(frozen=True)
class Annotation:
    table: np.ndarray  # a row for each label: eight coordinates, kind, occlusion, area or NaN
    relative: bool = False  # whether coordinates are fractions of the image's sides
    rotated: bool = False
    size: tuple[int, int] | None = None  # the image's width and height, where the file states them
    image_id: int | str | None = None

    @property
    def corners(self) -> np.ndarray:
        return self.table[:, :8].reshape(-1, 4, 2)

    @property
    def kinds(self) -> np.ndarray:
        return self.table[:, 8]

    @property
    def occlusions(self) -> np.ndarray:
        return self.table[:, 9]

    @property
    def areas(self) -> np.ndarray:
        return self.table[:, 10]


@dataclass
class Rows:
    """What a parser gathers. A class is a name, or a number where the format has no names."""

    path: str
    relative: bool = False
    rotated: bool = False
    size: tuple[int, int] | None = None
    image_id: int | str | None = None
    values: "array[float]" = field(default_factory=lambda: array("d"))  # the table, row by row
    classes: list[str | int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    unit: str = "line"  # what `places` counts
    boxless: list[int] = field(default_factory=list)  # the places of labels with no usable box

    def where(self, place: int) -> str:
        return f"{self.path}, {self.unit} {place}"

    def add_corners(
        self, place: int, name: str | int, corners: Sequence[float], kind: int = 0
    ) -> None:
        self.rotated = True
        self._add(place, name, [*corners, kind, 0, np.nan])

    def add_upright(
        self,
        place: int,
        name: str | int,
        xyxy: Sequence[float],
        kind: int = 0,
        occlusion: float = 0,
        area: float = np.nan,
    ) -> None:
        x0, y0, x1, y1 = xyxy
        if x1 < x0 or y1 < y0:
            raise InputError(f"{self.where(place)}: the box has a negative width or height")
        self._add(place, name, [x0, y0, x1, y0, x1, y1, x0, y1, kind, occlusion, area])

    def _add(self, place: int, name: str | int, values: list[float]) -> None:
        if len(self.classes) == MOST_LABELS:
            raise InputError(f"{self.path}: more than the limit of {MOST_LABELS} labels an image")
        self.values.fromlist(values)
        self.classes.append(name)
        self.places.append(place)
