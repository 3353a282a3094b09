"""Writing a stream of detections to a folder, a frame at a time."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from ivyolo._support.files import AnyPath, require_unused
from ivyolo._support.prefetch import prefetch
from ivyolo._support.progress import progress_bar
from ivyolo.data.formats.results import coco_entries, dota_file_name, dota_rows
from ivyolo.data.tables import PredictionTable
from ivyolo.errors import InputError
from ivyolo.imaging import drawing
from ivyolo.imaging.images import Size, from_bgr, size_of, write_image
from ivyolo.inference.detections import Detections
from ivyolo.inference.sources import FramePair

Writer = Callable[[FramePair, Detections], None]
_WIDEST_PANEL = 1920


def write_predictions(
    stream: Iterable[tuple[FramePair, Detections]],
    out: AnyPath,
    formats: Sequence[str] = (),
    pictures: bool = True,
) -> tuple[int, int]:
    """Write ``detections.jsonl``, the pictures and ``formats`` to the new folder ``out``.

    Writing runs on its own thread. Returns the numbers of frames and of objects.
    """
    if not set(formats) <= _FORMATS.keys():
        raise InputError(f"save takes {', '.join(_FORMATS)}, not {', '.join(formats)}")
    folder, remaining = require_unused(out), iter(stream)
    first = next(remaining, None)  # a source that cannot be read leaves no folder behind
    if first is None:
        raise InputError("no frame could be read")
    folder.mkdir(parents=True, exist_ok=True)
    openers: list[Callable[..., Any]] = [
        _json_lines,
        *(_FORMATS[name] for name in dict.fromkeys(formats)),
    ]
    if pictures:
        openers.append(_pictures if first[0].time is None else _video)

    frames = objects = 0
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(opener(folder, *first)) for opener in openers]
        advance = stack.enter_context(progress_bar("Detecting", None))

        def write(item: tuple[FramePair, Detections]) -> int:
            for writer in writers:
                writer(*item)
            return len(item[1])

        counts = prefetch(write, itertools.chain([first], remaining), depth=8, workers=1)
        for count in stack.enter_context(contextlib.closing(counts)):
            frames, objects = frames + 1, objects + count
            advance()
    return frames, objects


def _frame_size(moment: FramePair) -> Size:
    return size_of(getattr(moment, moment.cameras[0]))


def _file_for(folder: Path, moment: FramePair, suffix: str) -> Path:
    path = folder / f"{moment.name}{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _as_table(found: Detections) -> PredictionTable:
    scores, boxes = found.scores.double().numpy(), found.boxes.double().numpy()
    return PredictionTable(np.zeros(len(found), np.int64), found.labels.numpy(), scores, boxes)


@contextlib.contextmanager
def _json_lines(folder: Path, *_: object) -> Iterator[Writer]:
    with (folder / "detections.jsonl").open("x", buffering=1) as file:

        def write(moment: FramePair, found: Detections) -> None:
            clock = {} if moment.time is None else {"time": round(moment.time, 4)}
            frame = {"frame": moment.name, **clock, "cameras": moment.cameras}
            record = frame | {"size": _frame_size(moment), "detections": found.as_records()}
            file.write(json.dumps(record) + "\n")

        yield write


@contextlib.contextmanager
def _pictures(folder: Path, *_: object) -> Iterator[Writer]:
    def write(moment: FramePair, found: Detections) -> None:
        picture = drawing.side_by_side(moment.visible, moment.infrared, found.overlay())
        write_image(_file_for(folder / "pictures", moment, ".jpg"), picture)

    yield write


@contextlib.contextmanager
def _video(folder: Path, first: FramePair, _: Detections) -> Iterator[Writer]:
    """Matroska, which plays up to wherever it was cut off."""
    width, height = _frame_size(first)
    shrink = min(1.0, _WIDEST_PANEL / max(width, height))
    panel = max(2, round(width * shrink / 2) * 2), max(2, round(height * shrink / 2) * 2)
    path, rate = folder.absolute() / "annotated.mkv", first.rate or 1
    video = cv2.VideoWriter(
        str(path), cv2.VideoWriter.fourcc(*"mp4v"), rate, (2 * panel[0], panel[1])
    )
    if not video.isOpened():
        raise InputError(f"{path}: cannot be written as a video")
    written = 0

    def write(moment: FramePair, found: Detections) -> None:
        nonlocal written
        views = (moment.visible, found), (moment.infrared, found.in_infrared)
        panels = [
            drawing.fit(None if i is None else drawing.draw(i, own.overlay()), panel)
            for i, own in views
        ]
        picture = from_bgr(np.concatenate(panels, axis=1))
        # A frame stands until the next is due, so that the video keeps real time.
        due = round(((moment.time or 0) - (first.time or 0)) * rate) + 1
        for _ in range(max(1, min(due - written, round(10 * rate)))):
            video.write(picture)
        written = max(due, written + 1)

    try:
        yield write
    finally:
        video.release()


@contextlib.contextmanager
def _yolo(folder: Path, _: FramePair, first: Detections) -> Iterator[Writer]:
    (folder / "labels").mkdir()
    names = "".join(" ".join(name.split()) + "\n" for name in first.names)
    (folder / "classes.txt").write_text(names, encoding="utf-8", errors="replace")

    def write(moment: FramePair, found: Detections) -> None:
        points = found.corners if found.rotated else found.boxes[:, :4].unflatten(1, (2, 2))
        rows = (points / torch.tensor(_frame_size(moment))).flatten(1).tolist()
        lines = (
            f"{label} {' '.join(f'{value:.6f}' for value in row)}\n"
            for label, row in zip(found.labels.tolist(), rows, strict=True)
        )
        _file_for(folder / "labels", moment, ".txt").write_text("".join(lines))

    yield write


@contextlib.contextmanager
def _coco(folder: Path, *_: object) -> Iterator[Writer]:
    with (folder / "detections.json").open("x") as file:
        separators = itertools.chain([""], itertools.repeat(",\n"))

        def write(moment: FramePair, found: Detections) -> None:
            categories = range(len(found.names))
            for entry in coco_entries(_as_table(found), [moment.name], categories, found.names):
                file.write(next(separators) + json.dumps(entry))

        file.write("[")
        try:
            yield write
        finally:
            file.write("]\n")


@contextlib.contextmanager
def _dota(folder: Path, _: FramePair, first: Detections) -> Iterator[Writer]:
    (folder / "dota").mkdir()
    paths = [folder / "dota" / dota_file_name(name) for name in first.names]
    for path in paths:
        path.touch()

    def write(moment: FramePair, found: Detections) -> None:
        rows = _as_table(found)
        for label in set(rows.labels.tolist()):
            with paths[label].open("a") as file:
                file.write(dota_rows(rows[rows.labels == label], [moment.name]))

    yield write


_FORMATS: dict[str, Callable[..., Any]] = {"yolo": _yolo, "coco": _coco, "dota": _dota}
