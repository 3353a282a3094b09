"""The text formats: YOLO, DOTA, KAIST and VEDAI."""

from collections.abc import Callable

from ivyolo._support.files import read_text
from ivyolo._support.rows import is_number, numbers, rows_of
from ivyolo.data.formats.annotation import Kind, Rows
from ivyolo.errors import InputError

_DOTA_HEADERS = ("imagesource", "gsd")


def _wrong_length(rows: Rows, line: int, fields: list[str], expected: str) -> InputError:
    return InputError(f"{rows.where(line)}: {len(fields)} fields, but a row is {expected}")


def _class_number(rows: Rows, line: int, value: float) -> int:
    if value < 0 or not value.is_integer():
        raise InputError(f"{rows.where(line)}: class {value:g} is not a whole number from 0")
    return int(value)


def _yolo(rows: Rows, line: int, fields: list[str]) -> None:
    if len(fields) != 5 and len(fields) != 9:
        raise _wrong_length(rows, line, fields, "a class, then cx cy w h or four corners")
    first, *values = numbers(fields, rows.path, line)
    label = _class_number(rows, line, first)
    if max(values) > 2 or min(values) < -1:  # a box may overhang its image
        raise InputError(
            f"{rows.where(line)}: {max(values, key=abs):g} is no fraction of the image's size;"
            " YOLO coordinates run from 0 to 1"
        )
    rows.relative = True
    if len(values) == 8:
        rows.add_corners(line, label, values)
        return
    x, y, w, h = values
    if not (-0.1 <= x <= 1.1 and -0.1 <= y <= 1.1):
        raise InputError(f"{rows.where(line)}: the centre ({x:g}, {y:g}) is outside 0 to 1")
    if w == 0 or h == 0:
        rows.boxless.append(line)
    else:
        rows.add_upright(line, label, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))


def _dota(rows: Rows, line: int, fields: list[str]) -> None:
    if fields[0].lower().startswith(_DOTA_HEADERS):
        return
    if len(fields) < 9:
        raise _wrong_length(rows, line, fields, "four corners, a class and a difficulty")
    difficulty = float(fields.pop()) if len(fields) > 9 and is_number(fields[-1]) else 0
    kind = Kind.DIFFICULT if difficulty else Kind.OBJECT
    rows.add_corners(line, " ".join(fields[8:]), numbers(fields[:8], rows.path, line), kind)


def _kaist(rows: Rows, line: int, fields: list[str]) -> None:
    if fields[0].startswith("%"):
        return
    if len(fields) != 12:
        raise _wrong_length(rows, line, fields, "a class, x y w h, and seven more numbers")
    x, y, w, h, occlusion, *_, ignore, _angle = numbers(fields[1:], rows.path, line)
    kind = Kind.REGION if ignore else Kind.OBJECT
    rows.add_upright(line, fields[0], (x, y, x + w, y + h), kind, occlusion)


def _vedai(rows: Rows, line: int, fields: list[str]) -> None:
    if len(fields) != 5 and len(fields) != 14:
        raise _wrong_length(rows, line, fields, "cx cy angle, a class, two flags, four x, four y")
    values = numbers(fields, rows.path, line)
    if len(values) == 5:
        rows.boxless.append(line)
        return
    corners = [value for point in zip(values[6:10], values[10:], strict=True) for value in point]
    rows.add_corners(line, str(_class_number(rows, line, values[3])), corners)


PARSERS: dict[str, Callable[[Rows, int, list[str]], None]] = {
    "yolo": _yolo,
    "dota": _dota,
    "kaist": _kaist,
    "vedai": _vedai,
}


def _recognise(first_row: list[str]) -> str:
    if first_row[0].startswith("%") or (len(first_row) == 12 and not is_number(first_row[0])):
        return "kaist"
    if first_row[0].lower().startswith(_DOTA_HEADERS):
        return "dota"
    named = len(first_row) >= 9 and first_row[8][0].isalpha() and not is_number(first_row[8])
    return "dota" if named and first_row[8].lower() not in ("nan", "inf") else "yolo"


def read(path: str, label_format: str | None) -> Rows:
    """Without ``label_format``, the first row tells YOLO, DOTA and KAIST apart."""
    rows = Rows(path)
    for line, fields in rows_of(read_text(path)):
        label_format = label_format or _recognise(fields)
        PARSERS[label_format](rows, line, fields)
    return rows
