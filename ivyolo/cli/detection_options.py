"""Options of ``predict`` and ``eval`` that choose what is detected."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from ivyolo.errors import InputError

Classes = Annotated[
    list[str] | None, Option(help="Only these classes, such as person,car. [default: all]")
]
ClassAgnostic = Annotated[
    bool, Option("--class-agnostic", help="Let NMS drop a box for one of another class.")
]
Tile = Annotated[
    bool, Option("--tile", help="Also detect in tiles, for small objects in large frames.")
]
TileSize = Annotated[
    int | None, Option(min=1, help="Tiles of this side in source pixels. [default: as trained]")
]


def class_names(values: Sequence[str] | None, known: Sequence[str]) -> list[str] | None:
    """The names in ``--classes``, given one by one or with commas."""
    if not values:
        return None
    names = []
    for value in values:
        names += [value] if value in known else [word.strip() for word in value.split(",")]
    return names


def confidences(
    values: Sequence[str] | None, names: Sequence[str], default: float
) -> float | dict[str | int, float]:
    """From ``--confidence``: a number for all classes, and ``NAME=NUMBER`` for single ones."""
    by_name: dict[str | int, float] = {}
    for value in values or ():
        for part in value.split(",") if value.count("=") > 1 else [value]:
            name, equals, number = part.rpartition("=")
            try:
                confidence = float(number)
            except ValueError:
                raise InputError(
                    f"confidence must be a number such as 0.4, or person=0.4, not {part!r}"
                ) from None
            if equals:
                by_name[name.strip()] = confidence
            else:
                default = confidence
    return dict.fromkeys(names, default) | by_name if by_name else default
