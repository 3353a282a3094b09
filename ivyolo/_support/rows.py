"""Rows of fields in a text file, however they are separated."""

import math
import re
from collections.abc import Iterator, Sequence

from ivyolo.errors import InputError

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A")


def rows_of(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields, less blank lines and ``#`` comments.

    Fields are separated by spaces, tabs, semicolons or commas. Where the separator is not a comma,
    a comma inside a field is a decimal comma.
    """
    plain = not any(mark in text for mark in ',;"')
    for number, line in enumerate(text.splitlines(), 1):
        fields = line.split() if plain else _untidy_fields(line)
        if fields and (fields[0][0] != "#" or _SPREADSHEET_ERROR.fullmatch(fields[0])):
            yield number, fields


def _untidy_fields(line: str) -> list[str]:
    fields = [field.strip(",") for field in line.replace(";", " ").split()]
    if len(fields) == 1 or any(field.count(",") > 1 for field in fields):
        fields = line.replace(";", " ").split(",")
    fields = [field.strip().strip('"') for field in fields]
    return [f.replace(",", ".") if f[-1].isdigit() else f for f in fields if f]


def numbers(
    fields: Sequence[str | None], path: object, place: int, unit: str = "line"
) -> list[float]:
    """The fields as finite numbers, or an error that names the file and the line in it."""
    try:
        values = list(map(float, fields))  # type: ignore[arg-type]
        if math.isfinite(sum(values)):
            return values
    except (TypeError, ValueError):
        pass
    wrong = next((field for field in fields if not is_number(field)), fields[0])
    cause = (
        "a number is missing" if wrong is None else f"{str(wrong)[:40]!r} is not a finite number"
    )
    raise InputError(f"{path}, {unit} {place}: {cause}")


def is_number(field: str | None) -> bool:
    """Whether a field is a finite number."""
    try:
        return math.isfinite(float(field))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
