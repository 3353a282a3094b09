"""Writing detections a frame at a time, as result files or as the labels of a data set."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
import yaml

from ivyolo import boxes as geometry
from ivyolo._support.files import OutputFile, safe_file_name, write_bytes, write_output
from ivyolo.data.dataset import class_key
from ivyolo.data.tables import corners_of

DOTA_PREFIX = "Task1_"
IMAGES, INFRARED_IMAGES = "images", "images_ir"
_COCO_LABELS = "annotations/instances_default.json"  # where CVAT looks


@dataclass(frozen=True)
class ResultClasses:
    """What the frames of one file have in common."""

    names: Sequence[str]
    category_ids: Sequence[int | str]  # COCO's number for each name
    rotated: bool


@dataclass(frozen=True)
class FrameResults:
    """One frame's detections, in pixels."""

    name: str
    number: int  # the frame's position, from 1
    boxes: np.ndarray  # [N, 5]
    scores: np.ndarray
    labels: np.ndarray
    image_id: int | str | None = None  # in the data set's COCO file
    corners: np.ndarray | None = None  # [N, 4, 2], where they are not those of the boxes
    infrared_boxes: np.ndarray | None = None  # where the two images' pixels differ
    track_ids: np.ndarray | None = None  # -1 for an object with no track yet
    # Labels also need their image: its width and height, and its file's name if it has one.
    size: tuple[int, int] = (0, 0)
    file_name: str | None = None

    def outlines(self) -> np.ndarray:
        """``[N, 4, 2]``"""
        return corners_of(self.boxes) if self.corners is None else self.corners

    def extents(self) -> np.ndarray:
        """``[N, 4]``: x, y, w, h of the upright box round each box."""
        xyxy = geometry.to_xyxy(torch.from_numpy(self.boxes)).numpy()
        return np.concatenate((xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]), axis=1)


Writer = Callable[[FrameResults], None]
OpenWriter = Callable[[Path, ResultClasses], AbstractContextManager[Writer]]


def number_classes(names: Sequence[str], stated: Mapping[str, Any] | None) -> list[int | str]:
    """COCO's id for each name: as ``stated`` by name, or else the next free number from 1."""
    known = {
        class_key(name): int(number) if str(number).isdecimal() else number
        for name, number in (stated or {}).items()
    }
    free = itertools.count(max((n for n in known.values() if isinstance(n, int)), default=0) + 1)
    return [known[key] if key in known else next(free) for key in map(class_key, names)]


def flat_name(frame_name: str) -> str:
    """A frame's name without folders, as labelling tools want it. It still names that frame."""
    return frame_name.replace("/", "_")


@contextlib.contextmanager
def _json_list(file: OutputFile) -> Iterator[Callable[[list[Any]], None]]:
    """Yield a function that adds entries. The list is closed however the run ends."""
    separator = ""

    def extend(entries: list[Any]) -> None:
        nonlocal separator
        if entries:
            file.write(separator + json.dumps(entries)[1:-1])
            separator = ",\n"

    file.write("[")
    try:
        yield extend
    finally:
        file.write("]\n")


def _coco_entries(
    frame: FrameResults, classes: ResultClasses, shared: dict[str, Any], columns: dict[str, Any]
) -> list[dict[str, Any]]:
    """An entry for each detection: ``shared``, the usual keys, and the further ``columns``."""
    columns = {
        "category_id": [classes.category_ids[label] for label in frame.labels.tolist()],
        "score": frame.scores.tolist(),
        "bbox": frame.extents().round(4).tolist(),
    } | columns
    if classes.rotated:
        columns["rbox"] = frame.boxes.round(6).tolist()
    rows = zip(*columns.values(), strict=True)
    return [shared | dict(zip(columns, row, strict=True)) for row in rows]


@contextlib.contextmanager
def coco_results(folder: Path, classes: ResultClasses) -> Iterator[Writer]:
    """``detections.json``. Images and classes are also named, so that no numbering is assumed."""
    with OutputFile(folder / "detections.json") as file, _json_list(file) as extend:

        def write(frame: FrameResults) -> None:
            image_id = frame.name if frame.image_id is None else frame.image_id
            columns = {"category_name": [classes.names[label] for label in frame.labels.tolist()]}
            if frame.infrared_boxes is not None:
                columns["infrared_box"] = frame.infrared_boxes.round(6).tolist()
            shared = {"image_id": image_id, "file_name": frame.name}
            extend(_coco_entries(frame, classes, shared, columns))

        yield write


@contextlib.contextmanager
def dota_results(folder: Path, classes: ResultClasses) -> Iterator[Writer]:
    """``dota/Task1_<class>.txt``. Whatever would split an image's name is percent-encoded."""
    paths = [folder / "dota" / f"{DOTA_PREFIX}{safe_file_name(n)}.txt" for n in classes.names]
    for path in paths:
        write_output(path, b"")

    def write(frame: FrameResults) -> None:
        image = quote(frame.name, errors="surrogatepass")
        rows = np.column_stack((frame.scores, frame.outlines().reshape(-1, 8)))
        row_format = "{:.9g}" + " {:.4f}" * 8
        for label in np.unique(frame.labels).tolist():
            own_rows = rows[frame.labels == label].tolist()
            with OutputFile(paths[label], append=True) as file:
                file.write("".join(f"{image} {row_format.format(*row)}\n" for row in own_rows))

    yield write


@contextlib.contextmanager
def kaist_results(folder: Path, classes: ResultClasses) -> Iterator[Writer]:
    """``detections.txt``, for upright boxes of one class."""
    with OutputFile(folder / "detections.txt") as file:

        def write(frame: FrameResults) -> None:
            rows = zip(frame.extents().tolist(), frame.scores.tolist(), strict=True)
            file.write("".join(f"{frame.number},{_commas(box)},{s:.9g}\n" for box, s in rows))

        yield write


@contextlib.contextmanager
def mot_results(folder: Path, classes: ResultClasses) -> Iterator[Writer]:
    """``mot.txt``, as MOTChallenge takes it: the upright box round each object with a track."""
    with OutputFile(folder / "mot.txt") as file:

        def write(frame: FrameResults) -> None:
            assert frame.track_ids is not None
            rows = zip(frame.track_ids, frame.extents().tolist(), frame.scores, strict=True)
            lines = (
                f"{frame.number},{track},{_commas(box)},{score:.6f},-1,-1,-1\n"
                for track, box, score in rows
                if track >= 0
            )
            file.write("".join(lines))

        yield write


def _commas(values: Sequence[float]) -> str:
    return ",".join(f"{value:.4f}" for value in values)


@contextlib.contextmanager
def yolo_labels(folder: Path, classes: ResultClasses) -> Iterator[Writer]:
    """``labels/<frame>.txt`` and ``classes.txt``."""
    names = "".join(" ".join(name.split()) + "\n" for name in classes.names)
    write_output(folder / "classes.txt", names.encode(errors="replace"))

    def write(frame: FrameResults) -> None:
        points = frame.outlines() if classes.rotated else frame.boxes[:, :4].reshape(-1, 2, 2)
        lines = (
            f"{label} {' '.join(f'{value:.6f}' for value in fractions.flat)}\n"
            for label, fractions in zip(frame.labels, points / frame.size, strict=True)
        )
        write_output(folder / "labels" / f"{flat_name(frame.name)}.txt", "".join(lines).encode())

    yield write


@contextlib.contextmanager
def coco_labels(folder: Path, classes: ResultClasses) -> Iterator[Writer]:
    """A COCO label file. A rotated box is also a polygon, for tools that do not know ``rbox``."""
    images: list[dict[str, Any]] = []
    annotation_ids = itertools.count(1)
    categories = [
        {"id": number, "name": name}
        for number, name in zip(classes.category_ids, classes.names, strict=True)
    ]

    def entries_of(frame: FrameResults) -> list[dict[str, Any]]:
        if frame.file_name is None:
            return []
        width, height = frame.size
        image_id = len(images) + 1
        images.append(
            {"id": image_id, "file_name": frame.file_name, "width": width, "height": height}
        )
        columns = {
            "id": [next(annotation_ids) for _ in frame.scores],
            "area": (frame.boxes[:, 2] * frame.boxes[:, 3]).round(2).tolist(),
            "segmentation": [[] for _ in frame.scores],
        }
        if classes.rotated:
            columns["segmentation"] = frame.outlines().reshape(-1, 1, 8).round(4).tolist()
        return _coco_entries(frame, classes, {"image_id": image_id, "iscrowd": 0}, columns)

    with OutputFile(folder / _COCO_LABELS) as file:
        file.write(f'{{"info": {{}}, "categories": {json.dumps(categories)},\n"annotations": ')
        try:
            with _json_list(file) as extend:
                yield lambda frame: extend(entries_of(frame))
        finally:
            file.write(f', "images": {json.dumps(images)}}}\n')


def write_data_yaml(folder: Path, names: Sequence[str], formats: Sequence[str]) -> None:
    """Beside YOLO labels it has no other keys, because CVAT takes each for a split."""
    content: dict[str, Any] = {"train": IMAGES, "names": list(names)}
    if "yolo" not in formats:
        content["train_labels"] = _COCO_LABELS
    write_bytes(folder / "data.yaml", yaml.safe_dump(content, allow_unicode=True).encode())


RESULT_WRITERS: dict[str, OpenWriter] = {
    "coco": coco_results,
    "dota": dota_results,
    "kaist": kaist_results,
    "mot": mot_results,
}
LABEL_WRITERS: dict[str, OpenWriter] = {"yolo": yolo_labels, "coco": coco_labels}
