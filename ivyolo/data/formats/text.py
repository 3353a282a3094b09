"""The text formats, with a file for each image: YOLO, DOTA, KAIST and VEDAI."""

from collections.abc import Callable

from ivyolo._support.files import read_text
from ivyolo._support.rows import is_number, numbers, rows_of
from ivyolo.data.formats.annotation import Kind, Rows, bounds_of
from ivyolo.errors import InputError

_DOTA_HEADERS = ("imagesource", "gsd")
_LARGEST_FRACTION = 2  # a box may overhang its image, but a side longer than this is in pixels


def _wrong_length(rows: Rows, line: int, fields: list[str], expected: str) -> InputError:
    return InputError(f"{rows.where(line)}: {len(fields)} fields, but a row is {expected}")


def _class_number(rows: Rows, line: int, value: float) -> int:
    if value < 0 or not value.is_integer():
        raise InputError(f"{rows.where(line)}: class {value:g} is not a whole number from 0")
    return int(value)


def _yolo(rows: Rows, line: int, fields: list[str]) -> None:
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise _wrong_length(rows, line, fields, "a class, then cx cy w h or a polygon's points")
    first, *values = numbers(fields, rows.path, line)
    label = _class_number(rows, line, first)
    rows.relative = True
    if len(values) == 4:
        x, y, width, height = values
        rows.add_upright(
            line, label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        )
    else:
        left, top, right, bottom = bounds_of(values)
        width, height = right - left, bottom - top
        rows.add_polygon(line, label, values)
    if width > _LARGEST_FRACTION or height > _LARGEST_FRACTION:
        raise InputError(
            f"{rows.where(line)}: {max(values, key=abs):g} is no fraction of the image's size;"
            " YOLO coordinates run from 0 to 1"
        )


def _yolo_pose(rows: Rows, line: int, fields: list[str]) -> None:
    _yolo(rows, line, fields[:5])  # key points follow the box


def _dota(rows: Rows, line: int, fields: list[str]) -> None:
    if fields[0].lower().startswith(_DOTA_HEADERS):
        return
    if len(fields) < 9:
        raise _wrong_length(rows, line, fields, "four corners, a class and a difficulty")
    difficulty = float(fields.pop()) if len(fields) > 9 and is_number(fields[-1]) else 0
    if len(fields) > 10 and is_number(fields[8]) and is_number(fields[9]):
        raise InputError(f"{rows.where(line)}: more than the four corners of a DOTA row")
    kind = Kind.DIFFICULT if difficulty else Kind.OBJECT
    rows.add_corners(line, " ".join(fields[8:]), rows.numbers(line, fields[:8]), kind)


def _kaist(rows: Rows, line: int, fields: list[str]) -> None:
    if fields[0].startswith("%"):
        return
    if len(fields) != 12:
        raise _wrong_length(rows, line, fields, "a class, x y w h, and seven more numbers")
    x, y, w, h, occlusion, *_visible_part, ignore, degrees = rows.numbers(line, fields[1:])
    kind = Kind.REGION if ignore else Kind.OBJECT
    edges = x, y, x + w, y + h
    rows.add_upright(line, fields[0], edges, kind, degrees=degrees, occlusion=occlusion)


def _vedai(rows: Rows, line: int, fields: list[str]) -> None:
    if len(fields) != 5 and len(fields) != 14:
        raise _wrong_length(rows, line, fields, "cx cy angle, a class, two flags, four x, four y")
    values = rows.numbers(line, fields)
    if len(values) == 5:
        rows.boxless.append(line)
        return
    corners = [value for point in zip(values[6:10], values[10:], strict=True) for value in point]
    rows.add_corners(line, str(_class_number(rows, line, values[3])), corners)


PARSERS: dict[str, Callable[[Rows, int, list[str]], None]] = {
    "yolo": _yolo,
    "yolo-pose": _yolo_pose,
    "dota": _dota,
    "kaist": _kaist,
    "vedai": _vedai,
}


def _recognise(first_row: list[str]) -> str:
    if first_row[0].startswith("%") or (len(first_row) == 12 and not is_number(first_row[0])):
        return "kaist"
    if first_row[0].lower().startswith(_DOTA_HEADERS):
        return "dota"
    if len(first_row) < 9 or is_number(first_row[8]) or first_row[8].lower() in ("nan", "inf"):
        return "yolo"
    return "dota"


def read(path: str, label_format: str | None) -> Rows:
    """Without ``label_format``, the first row tells YOLO, DOTA and KAIST apart."""
    rows = Rows(path, label_format)
    for line, fields in rows_of(read_text(path)):
        rows.format = rows.format or _recognise(fields)
        PARSERS[rows.format](rows, line, fields)
    return rows
