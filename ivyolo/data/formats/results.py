"""Result files: COCO JSON, DOTA's Task1 files, and KAIST text."""

import json
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import torch

from ivyolo import boxes as geometry
from ivyolo._support.files import MEGABYTE, AnyPath, read_json, read_text, write_bytes
from ivyolo._support.rows import numbers, rows_of
from ivyolo.data import pairing
from ivyolo.data.dataset import class_key
from ivyolo.data.folders import find
from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.errors import InputError

FORMATS = ("coco", "dota", "kaist")
_LIMIT = 2048 * MEGABYTE
_TASK = "task1_"


def read_results(path: AnyPath, truth: GroundTruth) -> PredictionTable:
    """A .json file is COCO's. A folder or a file called Task1_* is DOTA's. Others are KAIST's."""
    path = Path(path)
    if path.is_dir() or path.name.lower().startswith(_TASK):
        found = _read_dota(path, truth)
    else:
        found = (_read_coco if path.suffix.lower() == ".json" else _read_kaist)(path, truth)
    return found[found.labels >= 0] if (found.labels < 0).any() else found


def _image_finder(truth: GroundTruth) -> Callable[[object], int | None]:
    """By an image's id in the label file, or else by its name."""
    by_name = {pairing.key_of(frame.name): index for index, frame in enumerate(truth.frames)}
    by_id = {str(int(key)): index for key, index in by_name.items() if key.isdecimal()}
    if truth.category_ids:
        by_id = {str(frame.annotation.image_id): index for index, frame in enumerate(truth.frames)}

    def position(reference: object) -> int | None:
        text = str(reference)
        if text in by_id:
            return by_id[text]
        key = pairing.resolve(text, by_name) or pairing.resolve(unquote(text), by_name)
        return None if key is None else by_name[key]

    return position


def _look_up(
    values: Sequence[Any],
    finder: Callable[[Any], int | None],
    where: Callable[[int], str],
    what: str,
) -> np.ndarray:
    positions = {value: finder(value) for value in dict.fromkeys(values)}
    for value, position in positions.items():
        if position is None:
            place = where(values.index(value))
            raise InputError(f"{place}: {what} {value} is not in this split of the data set")
    return np.fromiter(map(positions.__getitem__, values), np.int64, len(values))


def _from_extents(extents: np.ndarray) -> np.ndarray:
    x, y, w, h = extents.T
    return np.stack((x + w / 2, y + h / 2, w, h, np.zeros_like(x)), axis=1)


def _read_coco(path: Path, truth: GroundTruth) -> PredictionTable:
    try:
        return _parse_coco(path, truth, read_json(path))
    except KeyError as error:
        raise InputError(f"{path}: not a COCO result file; a detection lacks {error}") from None
    except TypeError:
        raise InputError(f"{path}: not a COCO result file, which is a list of detections") from None


def _parse_coco(path: Path, truth: GroundTruth, content: Any) -> PredictionTable:
    entries = content["annotations"] if isinstance(content, dict) else content

    def where(row: int) -> str:
        return f"{path}, detection {row + 1}"

    def column(key: str, width: int) -> np.ndarray:
        values = [entry[key] for entry in entries]
        try:
            flat = values if width == 1 else chain.from_iterable(values)
            if width == 1 or set(map(len, values)) <= {width}:
                array = np.fromiter(flat, np.float64, len(values) * width)
                if np.isfinite(array).all():
                    return array.reshape(-1, width)
        except (TypeError, ValueError):
            pass
        for row, value in enumerate(values):
            fields = value if isinstance(value, list) else [value]
            if len(numbers(fields, path, row + 1, "detection")) != width:
                raise InputError(f"{where(row)}: {key} must be {width} numbers")
        raise TypeError

    first = entries[0] if entries else {}
    images = _look_up([e["image_id"] for e in entries], _image_finder(truth), where, "image")
    if "category_name" in first:
        names = list(dict.fromkeys(entry["category_name"] for entry in entries))
        known = {class_key(name): label for label, name in enumerate(truth.names)}
        labels = dict(zip(names, (known.get(class_key(str(n)), -1) for n in names), strict=True))
        classes = _look_up([e["category_name"] for e in entries], labels.get, where, "class")
    else:
        ids = truth.category_ids or {str(label): label for label in range(len(truth.names))}
        values = [entry["category_id"] for entry in entries]
        classes = _look_up(values, lambda value: ids.get(str(value)), where, "category_id")
    found = column("rbox", 5) if "rbox" in first else _from_extents(column("bbox", 4))
    return PredictionTable(images, classes, column("score", 1)[:, 0], found)


def _table(
    path: Path, width: int, form: str, named: bool
) -> tuple[list[int], list[str], np.ndarray]:
    """Each row's line, the name that it begins with if ``named``, and its ``width`` numbers."""
    lines, names, values = [], [], []
    for line, fields in rows_of(read_text(path, _LIMIT)):
        if len(fields) <= width if named else len(fields) != width:
            raise InputError(f"{path}, line {line}: {len(fields)} fields, but a row is {form}")
        lines.append(line)
        names.append(" ".join(fields[:-width]))
        values += numbers(fields[-width:], path, line)
    return lines, names, np.array(values).reshape(-1, width)


def _read_kaist(path: Path, truth: GroundTruth) -> PredictionTable:
    lines, _, table = _table(path, 6, "the image's number from 1, x, y, w, h, score", named=False)
    wrong = (table[:, 0] < 1) | (table[:, 0] > len(truth.frames)) | (table[:, 0] % 1 != 0)
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(
            f"{path}, line {lines[row]}: image {table[row, 0]:g} is not from 1 to"
            f" {len(truth.frames)}"
        )
    images = table[:, 0].astype(np.int64) - 1
    return PredictionTable(images, np.zeros_like(images), table[:, 5], _from_extents(table[:, 1:5]))


def _read_dota(path: Path, truth: GroundTruth) -> PredictionTable:
    files = find(path, f"{_TASK}*.txt") if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: holds no Task1_<class>.txt files")
    labels = truth.positions_of([unquote(file.stem[len(_TASK) :]) for file in files], path)
    finder, images, tables = _image_finder(truth), [], []
    for file in files:
        lines, names, table = _table(file, 9, "an image, a score and four corners", named=True)
        images.append(_look_up(names, finder, lambda r: f"{file}, line {lines[r]}", "image"))  # noqa: B023
        tables.append(table)
    table = np.concatenate(tables)
    corners = table[:, 1:].reshape(-1, 4, 2)
    parts = torch.from_numpy(corners).split(1 << 16)
    found = torch.cat([geometry.enclose(part, truth.rotated) for part in parts]).numpy()
    classes = np.repeat(labels, [len(own) for own in images])
    return PredictionTable(np.concatenate(images), classes, table[:, 0], found, corners)


def extents_of(boxes: np.ndarray) -> np.ndarray:
    """x, y, w, h of the upright box round each box."""
    xyxy = geometry.to_xyxy(torch.from_numpy(boxes)).numpy()
    return np.concatenate((xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]), axis=1)


def coco_entries(
    found: PredictionTable,
    image_ids: Sequence[Any],
    category_ids: Sequence[Any],
    names: Sequence[str],
) -> list[dict[str, Any]]:
    labels = found.labels.tolist()
    columns = {
        "image_id": [image_ids[image] for image in found.images.tolist()],
        "category_id": [category_ids[label] for label in labels],
        "category_name": [names[label] for label in labels],
        "score": found.scores.tolist(),
        "bbox": extents_of(found.boxes).round(4).tolist(),
        "rbox": found.boxes.round(6).tolist(),
    }
    if not found.boxes[:, 4].any():
        del columns["rbox"]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def dota_file_name(class_name: str) -> str:
    return f"Task1_{quote(class_name, safe='')}.txt"


def dota_rows(found: PredictionTable, image_names: Sequence[str]) -> str:
    """Names are percent-encoded where they hold what a reader would take for a separator."""
    corners = found.outlines().reshape(-1, 8).tolist()
    return "".join(
        f"{quote(image_names[image])} {score:.9g} {' '.join(f'{v:.3f}' for v in row)}\n"
        for image, score, row in zip(
            found.images.tolist(), found.scores.tolist(), corners, strict=True
        )
    )


def write_results(
    folder: Path, result_format: str, truth: GroundTruth, found: PredictionTable
) -> None:
    """Write ``detections.json``, a folder ``dota``, or ``detections.txt``."""
    if result_format == "coco":
        ids = [
            f.name if f.annotation.image_id is None else f.annotation.image_id for f in truth.frames
        ]
        stated = {label: number for number, label in (truth.category_ids or {}).items()}
        categories = [stated.get(label, str(label)) for label in range(len(truth.names))]
        numeric = [int(number) if number.isdecimal() else number for number in categories]
        entries = coco_entries(found, ids, numeric, truth.names)
        write_bytes(folder / "detections.json", json.dumps(entries).encode())
    elif result_format == "dota":
        (folder / "dota").mkdir()
        names = [frame.name for frame in truth.frames]
        for label, name in enumerate(truth.names):
            rows = dota_rows(found[found.labels == label], names)
            write_bytes(folder / "dota" / dota_file_name(name), rows.encode())
    else:
        table = np.column_stack((found.images + 1, extents_of(found.boxes), found.scores))
        lines = (
            "{:.0f},{:.4f},{:.4f},{:.4f},{:.4f},{:.9g}\n".format(*row) for row in table.tolist()
        )
        write_bytes(folder / "detections.txt", "".join(lines).encode())
