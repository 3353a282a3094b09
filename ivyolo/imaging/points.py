"""A file of points that match between the two cameras."""

import re

import numpy as np

from ivyolo._support.files import AnyPath, read_text
from ivyolo._support.rows import is_number, numbers, rows_of
from ivyolo.errors import InputError

_CAMERA_WORDS = "vis|rgb|colou?r", "infra|thermal|lwir|(?<![a-z])ir"


def _columns(titles: list[str]) -> list[int] | None:
    """Where the titles put visible x and y, then infrared x and y, if they name all four."""
    places = [
        [
            n
            for n, title in enumerate(titles)
            if re.search(camera, title, re.I) and axis in title.lower()
        ]
        for camera in _CAMERA_WORDS
        for axis in "xy"
    ]
    return [own[0] for own in places] if all(len(own) == 1 for own in places) else None


def read_points(path: AnyPath) -> np.ndarray:
    """``[N, 2, 2]``: each point in the visible image, then in the infrared one."""
    text = read_text(path)
    if ";" in text and re.search(r"\d,\d", text) and (mixed := re.search(r"\d+\.\d+", text)):
        line = text.count("\n", 0, mixed.start()) + 1
        raise InputError(f"{path}, line {line}: {mixed[0]} is ambiguous beside decimal commas")
    rows, columns, width = list(rows_of(text)), [0, 1, 2, 3], 4
    while rows and not any(map(is_number, rows[0][1])):
        line, titles = rows.pop(0)
        if named := _columns(titles):
            columns, width = named, len(titles)
        elif re.match(f"(?:[xy]_?)?(?:{_CAMERA_WORDS[1]})", titles[0], re.I) and len(titles) >= 4:
            raise InputError(f"{path}, line {line}: put the visible camera's columns first")
    points = []
    for line, fields in rows:
        if len(fields) != width:
            raise InputError(
                f"{path}, line {line}: {len(fields)} fields, but a row has {width}: visible x and"
                " y, then infrared x and y"
            )
        points.append(numbers([fields[column] for column in columns], path, line))
    return np.reshape(points, (-1, 2, 2))
