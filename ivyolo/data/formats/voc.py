"""Pascal VOC XML, and what DroneVehicle, KAIST, roLabelImg and CVAT add to it."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ivyolo._support.files import MEGABYTE, AnyPath, read_bytes
from ivyolo._support.rows import is_number, numbers
from ivyolo.data.formats.annotation import Kind, Rows, bounds_of, is_true
from ivyolo.errors import InputError

_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_EDGES = ("xmin", "ymin", "xmax", "ymax")
_EXTENT = ("x", "y", "w", "h")
_ROTATED = ("cx", "cy", "w", "h", "angle")
_ANGLE_TAGS = ("angle", "rotation", "theta")
_LABEL_TAG = re.compile(r"object$|box$|polygon$", re.IGNORECASE)


def parse_xml(path: AnyPath, limit: int) -> Element:
    """The root element of an XML file of at most ``limit`` bytes."""
    content = read_bytes(path, limit)
    try:
        return ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML ({error})") from None


def read(path: str) -> Rows:
    """One image's labels."""
    root = parse_xml(path, 16 * MEGABYTE)
    rows = Rows(path, "voc", unit="object")
    if (size := root.find("size")) is not None:
        rows.set_size(size.findtext("width"), size.findtext("height"))
    objects = root.findall("object")
    for place, item in enumerate(objects, 1):
        _add(rows, place, item)
    if not objects and any(_LABEL_TAG.search(element.tag) for element in root.iter()):
        raise InputError(
            f"{path}: not VOC XML, which has an <object> under its root for each label"
        )
    return rows


def _values(rows: Rows, place: int, element: Element, tags: Iterable[str]) -> list[float]:
    return numbers(list(map(element.findtext, tags)), rows.path, place, rows.unit)


def _add(rows: Rows, place: int, item: Element) -> None:
    name = item.findtext("name", "").strip()
    if not name:
        raise InputError(f"{rows.where(place)}: has no name")
    if (deleted := item.findtext("deleted")) and is_true(deleted):
        return
    difficult = item.findtext("difficult")
    kind = Kind.DIFFICULT if difficult and is_true(difficult) else Kind.OBJECT
    if (rotated := item.find("robndbox")) is not None:
        rows.add_rotated(place, name, _values(rows, place, rotated, _ROTATED), kind)
        return

    points = _polygon(rows, place, item)
    if points and item.findtext("type") == "bounding_box":  # LabelMe's XML
        degrees = _cvat_rotation(rows, place, item)
        rows.add_upright(place, name, bounds_of(points), kind, degrees=degrees)
    elif len(points) == 8:
        rows.add_polygon(place, name, points, kind)
    elif len(points) >= 6:
        rows.add_polygon(place, name, points, kind, _edges(rows, place, item))
    elif edges := _edges(rows, place, item):
        level = item.findtext("occlusion", "")
        occlusion = float(level) if level and is_number(level) else 0
        degrees = _cvat_rotation(rows, place, item)
        rows.add_upright(place, name, edges, kind, degrees=degrees, occlusion=occlusion)
    else:
        rows.boxless.append(place)


def _polygon(rows: Rows, place: int, item: Element) -> list[float]:
    """All its points, whether written as x1, y1, x2, ... or as elements with an x and a y."""
    polygon = item.find("polygon")
    if polygon is None:
        return []
    if polygon.find("x1") is None:
        points = [point for point in polygon if len(point)]
        return [value for point in points for value in _values(rows, place, point, "xy")]
    if len(polygon) == len(_CORNERS):
        return _values(rows, place, polygon, _CORNERS)
    texts = {element.tag: element.text for element in polygon}
    count = sum(tag.startswith("x") for tag in texts)
    return rows.numbers(place, [texts.get(f"{axis}{n + 1}") for n in range(count) for axis in "xy"])


def _edges(rows: Rows, place: int, item: Element) -> list[float] | None:
    box = item.find("bndbox")
    if box is None or len(box) == 0:
        return None
    for tag in _ANGLE_TAGS:
        if (angle := item.findtext(tag) or box.findtext(tag)) and is_true(angle):
            rows.unknown_angle = place
    if box.find("w") is None:
        return _values(rows, place, box, _EDGES)
    x, y, w, h = _values(rows, place, box, _EXTENT)
    return [x, y, x + w, y + h]


def _cvat_rotation(rows: Rows, place: int, item: Element) -> float:
    """In degrees. CVAT writes it among an object's attributes, as elements or as one text."""
    attributes = item.find("attributes")
    if attributes is None:
        return 0
    values = re.findall(r"\brotation=([^,\s]*)", attributes.text or "")
    for attribute in attributes:
        if attribute.findtext("name", "").strip().lower() == "rotation":
            values.append(attribute.findtext("value"))
    return rows.numbers(place, values)[0] if values else 0
