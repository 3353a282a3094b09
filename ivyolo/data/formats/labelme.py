"""LabelMe's JSON, with a file for each image. X-AnyLabeling writes it too."""

import math
from typing import Any

from ivyolo._support.files import read_json
from ivyolo.data.formats.annotation import Kind, Rows, bounds_of, is_true
from ivyolo.errors import InputError


def read(path: str) -> Rows:
    """One image's labels."""
    content = read_json(path)
    rows = Rows(path, "labelme", unit="shape")
    try:
        rows.set_size(content.get("imageWidth"), content.get("imageHeight"))
        for place, shape in enumerate(content["shapes"], 1):
            _add(rows, place, shape)
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path}: not a LabelMe file, which holds shapes with a label and points"
        ) from None
    return rows


def _add(rows: Rows, place: int, shape: dict[str, Any]) -> None:
    name = str(shape["label"] or "").strip()
    if not name:
        raise InputError(f"{rows.where(place)}: has no label")
    if any(len(point) != 2 for point in shape["points"]):
        raise InputError(f"{rows.where(place)}: each point must be an x and a y")
    points = rows.numbers(place, [value for point in shape["points"] for value in point])
    kind = Kind.DIFFICULT if is_true(shape.get("difficult")) else Kind.OBJECT
    shape_type = (shape.get("shape_type") or "polygon").strip().lower()
    if shape_type in ("rectangle", "mask") and points:  # from any corner to the opposite one
        rows.add_upright(place, name, bounds_of(points), kind)
    elif shape_type in ("oriented_rectangle", "rotation") and len(points) == 8:
        rows.add_corners(place, name, points, kind)
    elif shape_type == "circle" and len(points) == 4:
        x, y = points[:2]
        radius = math.dist(points[:2], points[2:])
        rows.add_upright(place, name, (x - radius, y - radius, x + radius, y + radius), kind)
    elif shape_type == "polygon":
        rows.add_polygon(place, name, points, kind)
    else:
        rows.boxless.append(place)
