"""The homography from a file of points that match between the two cameras."""

import re

import cv2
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
    return [place[0] for place in places] if all(len(place) == 1 for place in places) else None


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


def fit_homography(path: AnyPath) -> tuple[np.ndarray, np.ndarray]:
    """Fit to a file of matching points, a row each: visible x and y, then infrared x and y.

    Returns the homography and each point's error in infrared pixels.
    """
    points = read_points(path)
    if len(points) < 4:
        raise InputError(f"{path}: {len(points)} matching points, but a homography needs 4 or more")
    spreads = np.linalg.svd((points - points.mean(0)).transpose(1, 0, 2), compute_uv=False)
    matrix = cv2.findHomography(points[:, 0], points[:, 1])[0]
    flat = (spreads[:, 1] <= 1e-3 * spreads[:, 0]).any()
    if flat or matrix is None or not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < 3:
        raise InputError(f"{path}: the points lie on a line; choose some near each corner")
    mapped = cv2.perspectiveTransform(points[:, :1].copy(), matrix)[:, 0]
    return matrix, np.linalg.norm(mapped - points[:, 1], axis=1)
