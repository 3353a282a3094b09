"""Pascal VOC XML, with DroneVehicle's polygons and KAIST's x, y, w, h."""

from collections.abc import Iterable
from xml.etree import ElementTree

from ivyolo._support.files import MEGABYTE, read_bytes
from ivyolo._support.rows import is_number, numbers
from ivyolo.data.formats.annotation import Kind, Rows
from ivyolo.errors import InputError

_POLYGON = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_EDGES = ("xmin", "ymin", "xmax", "ymax")
_EXTENT = ("x", "y", "w", "h")


def read(path: str) -> Rows:
    try:
        root = ElementTree.fromstring(read_bytes(path, 16 * MEGABYTE))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML ({error})") from None
    rows = Rows(path, unit="object")
    if (size := root.find("size")) is not None:
        sides = size.findtext("width", ""), size.findtext("height", "")
        if is_number(sides[0]) and is_number(sides[1]):
            rows.size = int(float(sides[0])), int(float(sides[1]))
    for place, item in enumerate(root.findall("object"), 1):
        _add(rows, place, item)
    return rows


def _values(
    rows: Rows, place: int, element: ElementTree.Element, tags: Iterable[str]
) -> list[float]:
    return numbers(list(map(element.findtext, tags)), rows.path, place, rows.unit)


def _add(rows: Rows, place: int, item: ElementTree.Element) -> None:
    name = item.findtext("name", "").strip()
    if not name:
        raise InputError(f"{rows.where(place)}: has no name")
    difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
    kind = Kind.DIFFICULT if difficult else Kind.OBJECT
    if (polygon := item.find("polygon")) is not None and polygon.find("x4") is not None:
        rows.add_corners(place, name, _values(rows, place, polygon, _POLYGON), kind)
    elif (box := item.find("bndbox")) is None or len(box) == 0:
        rows.boxless.append(place)
    else:
        if box.find("w") is None:
            edges = _values(rows, place, box, _EDGES)
        else:
            x, y, w, h = _values(rows, place, box, _EXTENT)
            edges = [x, y, x + w, y + h]
        occlusion = item.findtext("occlusion", "")
        rows.add_upright(place, name, edges, kind, float(occlusion) if is_number(occlusion) else 0)
