"""Result files as they are written, before their images and classes are looked up."""

import json
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from ivyolo._support.files import MEGABYTE, read_json, read_text
from ivyolo._support.rows import numbers, rows_of
from ivyolo.data.folders import find
from ivyolo.data.formats.results.writing import DOTA_PREFIX
from ivyolo.errors import InputError

_LIMIT = 2048 * MEGABYTE
_JSON_LINES = "detections.jsonl"


class Reference(NamedTuple):
    """How a file refers to an image or a class: by name, by number, or both."""

    name: str | None
    number: int | str | None

    def __str__(self) -> str:
        return str(self.number if self.name is None else self.name)


@dataclass
class References:
    """A column of references, with each distinct one stored once."""

    codes: dict[tuple[Any, Any], int] = field(default_factory=dict)
    first_seen: list[str] = field(default_factory=list)  # by code: the file and the place
    rows: "array[int]" = field(default_factory=lambda: array("q"))

    def code_of(self, name: Any, number: Any, file: Path, unit: str, place: int) -> int:
        """The reference's code. A new one is noted with the place where it stands."""
        code = self.codes.get((name, number))
        if code is None:
            code = self.codes[name, number] = len(self.first_seen)
            self.first_seen.append(f"{file}, {unit} {place}" if unit else str(file))
        return code

    def distinct(self) -> list[Reference]:
        """In the order of their codes. Whole numbers that were written as floats are integers."""
        return [
            Reference(
                None if name is None else str(name),
                int(number) if isinstance(number, float) and number.is_integer() else number,
            )
            for name, number in self.codes
        ]


@dataclass
class ResultFile:
    """A row for each detection. Numbers are kept in flat arrays, as there may be millions."""

    path: Path
    format: str  # coco, jsonl, dota or kaist
    images: References = field(default_factory=References)
    classes: References = field(default_factory=References)
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    shapes: "array[float]" = field(default_factory=lambda: array("d"))  # boxes, or DOTA's corners
    # Where the file also gives boxes in the infrared image: their rows, and the boxes.
    infrared_rows: "array[int]" = field(default_factory=lambda: array("q"))
    infrared_boxes: "array[float]" = field(default_factory=lambda: array("d"))

    def add(
        self,
        image: int,
        class_code: int,
        score: float,
        shape: list[float],
        infrared_box: list[float] | None = None,
    ) -> None:
        """Add one detection."""
        if infrared_box is not None:
            self.infrared_rows.append(len(self.scores))
            self.infrared_boxes.fromlist(infrared_box)
        self.images.rows.append(image)
        self.classes.rows.append(class_code)
        self.scores.append(score)
        self.shapes.fromlist(shape)

    def shape_array(self, infrared: bool) -> np.ndarray:
        """Boxes ``[N, 5]`` or corners ``[N, 4, 2]``, with the ``infrared`` ones where given."""
        shapes = np.asarray(self.shapes)
        if self.format == "dota":
            return shapes.reshape(-1, 4, 2)
        boxes = shapes.reshape(-1, 5)
        if infrared and self.infrared_rows:
            boxes = boxes.copy()
            boxes[np.asarray(self.infrared_rows)] = np.asarray(self.infrared_boxes).reshape(-1, 5)
        return boxes


def parse(path: Path) -> ResultFile:
    """A .json file is COCO's, a .jsonl file is ours, Task1_* is DOTA's, and others are KAIST's.

    A folder stands for its Task1 files, or for the ``detections.jsonl`` that ``predict`` left.
    """
    if path.is_dir():
        if files := find(path, f"{DOTA_PREFIX.lower()}*.txt"):
            return _parse_dota(path, files)
        if (path / _JSON_LINES).is_file():
            return _parse_json_lines(path / _JSON_LINES)
        raise InputError(f"{path}: holds no {DOTA_PREFIX}<class>.txt files, and no {_JSON_LINES}")
    if path.name.lower().startswith(DOTA_PREFIX.lower()):
        return _parse_dota(path, [path])
    parsers = {".json": _parse_coco, ".jsonl": _parse_json_lines}
    return parsers.get(path.suffix.lower(), _parse_kaist)(path)


def _box(values: Any, length: int, key: str, path: Path, place: int, unit: str) -> list[float]:
    """``length`` finite numbers, of which the third and fourth are a width and a height."""
    if not isinstance(values, list) or len(values) != length:
        raise InputError(f"{path}, {unit} {place}: {key} must be {length} numbers")
    box = numbers(values, path, place, unit)
    if box[2] < 0 or box[3] < 0:
        raise InputError(f"{path}, {unit} {place}: {key} has a negative width or height")
    return box


def _upright_box(values: Any, key: str, path: Path, place: int, unit: str) -> list[float]:
    """From x, y, w, h. It runs for millions of rows, so the usual case is tested first."""
    try:
        x, y, width, height = values
        is_sound = width >= 0 and height >= 0 and math.isfinite(x + y + width + height)
    except (TypeError, ValueError):
        is_sound = False
    if not is_sound:
        x, y, width, height = _box(values, 4, key, path, place, unit)
    return [x + width / 2, y + height / 2, width, height, 0.0]


def _parse_coco(path: Path) -> ResultFile:
    file = ResultFile(path, "coco")
    unit = "detection"

    def take(entry: dict[str, Any]) -> dict[str, Any] | None:
        """Called by the JSON parser for each object. A detection is stored at once, and dropped."""
        if "image_id" not in entry:
            return entry
        place = len(file.scores) + 1
        name = entry.get("category_name")
        number = entry["category_id"] if name is None else None
        score, infrared_box = entry["score"], entry.get("infrared_box")
        if type(score) is not float or not math.isfinite(score):
            (score,) = numbers([score], path, place, unit)
        if entry.get("rbox") is None:
            box = _upright_box(entry["bbox"], "bbox", path, place, unit)
        else:
            box = _box(entry["rbox"], 5, "rbox", path, place, unit)
        file.add(
            file.images.code_of(entry.get("file_name"), entry["image_id"], path, unit, place),
            file.classes.code_of(name, number, path, unit, place),
            score,
            box,
            infrared_box and _box(infrared_box, 5, "infrared_box", path, place, unit),
        )
        return None

    try:
        content = read_json(path, object_hook=take)
        entries = content["annotations"] if isinstance(content, dict) else content
        if entries != [None] * len(file.scores):
            raise TypeError
        if isinstance(content, dict):
            _add_names(file.images, content.get("images", ()), "file_name")
            _add_names(file.classes, content.get("categories", ()), "name")
    except KeyError as error:
        raise InputError(f"{path}, detection {len(file.scores) + 1}: lacks {error}") from None
    except (TypeError, AttributeError, OverflowError):
        raise InputError(
            f"{path}: not a COCO result file, which is a list of detections with an image_id each"
        ) from None
    return file


def _add_names(references: References, entries: Sequence[dict[str, Any]], key: str) -> None:
    """A whole COCO file numbers its images and classes in its own way, and lists their names."""
    names = {entry.get("id"): entry.get(key) for entry in entries}
    references.codes = {
        (name or names.get(number), number): code
        for (name, number), code in references.codes.items()
    }


def _parse_json_lines(path: Path) -> ResultFile:
    file = ResultFile(path, "jsonl")
    for line, text in enumerate(read_text(path, _LIMIT).splitlines(), 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
            image = file.images.code_of(record["frame"], None, path, "line", line)
            for entry in record["detections"]:
                box = _box(entry["box"], 5, "box", path, line, "line")
                infrared_box = box if record.get("cameras") == ["infrared"] else None
                if "infrared_box" in entry:
                    infrared_box = _box(
                        entry["infrared_box"], 5, "infrared_box", path, line, "line"
                    )
                class_code = file.classes.code_of(str(entry["name"]), None, path, "line", line)
                (score,) = numbers([entry["score"]], path, line)
                file.add(image, class_code, score, box, infrared_box)
        except (json.JSONDecodeError, KeyError, TypeError):
            raise InputError(f"{path}, line {line}: not a line that `predict` writes") from None
    return file


def _parse_kaist(path: Path) -> ResultFile:
    file = ResultFile(path, "kaist")
    class_code = file.classes.code_of(None, 0, path, "", 0)
    for line, fields in rows_of(read_text(path, _LIMIT)):
        if len(fields) != 6:
            raise InputError(
                f"{path}, line {line}: {len(fields)} fields, but a row is the image's number from"
                " 1, x, y, w, h, score"
            )
        number, *extent, score = numbers(fields, path, line)
        image = file.images.code_of(None, number, path, "line", line)
        file.add(image, class_code, score, _upright_box(extent, "the box", path, line, "line"))
    return file


def _parse_dota(path: Path, files: Sequence[Path]) -> ResultFile:
    file = ResultFile(path, "dota")
    for part in files:
        class_name = unquote(part.stem[len(DOTA_PREFIX) :], errors="replace")
        class_code = file.classes.code_of(class_name, None, part, "", 0)
        for line, fields in rows_of(read_text(part, _LIMIT)):
            if len(fields) < 10:
                raise InputError(
                    f"{part}, line {line}: {len(fields)} fields, but a row is an image, a score"
                    " and four corners"
                )
            image = file.images.code_of(" ".join(fields[:-9]), None, part, "line", line)
            score, *corners = numbers(fields[-9:], part, line)
            file.add(image, class_code, score, corners)
    return file
