"""Writing a stream of detections to a folder, a frame at a time."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from ivyolo import boxes as geometry
from ivyolo._support.files import AnyPath, OutputFile, require_unused, write_output
from ivyolo._support.prefetch import prefetch
from ivyolo._support.progress import progress_bar
from ivyolo.data.formats.results.writing import (
    LABEL_WRITERS,
    RESULT_WRITERS,
    FrameResults,
    ResultClasses,
    number_classes,
    write_data_yaml,
)
from ivyolo.data.identity import TrainedOn
from ivyolo.errors import InputError
from ivyolo.imaging import drawing
from ivyolo.imaging.files import encode_image
from ivyolo.imaging.frames import FramePair
from ivyolo.imaging.video_writer import VideoWriter
from ivyolo.inference.dataset_images import DatasetImages
from ivyolo.inference.detections import Detections
from ivyolo.inference.detector import Detector
from ivyolo.model.input_settings import Homography, InputSettings

FORMATS = ("yolo", "coco", "dota", "mot")
_PICTURE_QUALITY = 90
_PIXELS_WAITING = 4_000_000  # of the frames that wait to be written

FrameWriter = Callable[[FramePair, Detections], None]


@dataclass(frozen=True)
class Outputs:
    """What is written besides ``detections.jsonl``."""

    formats: Sequence[str] = ()
    pictures: bool = True
    images: bool = True  # whether the data set that yolo and coco make gets its images
    main_camera: str = "visible"  # whose images that data set's labels are for
    inputs: InputSettings = field(default_factory=InputSettings)  # how the frames were read
    category_ids: Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        if not set(self.formats) <= set(FORMATS):
            raise InputError(f"save takes {', '.join(FORMATS)}, not {', '.join(self.formats)}")


@dataclass
class Written:
    """What a run wrote."""

    frames: int = 0
    objects: int = 0
    truncated_frames: int = 0  # that had more objects than max_detections


def category_ids_of(detector: Detector) -> list[int | str]:
    """COCO's id for each of its classes: that of the file it was trained on, or else from 1."""
    return number_classes(detector.names, TrainedOn.from_json(detector.trained_on).category_ids)


def write_predictions(
    stream: Iterable[tuple[FramePair, Detections]], out: AnyPath, outputs: Outputs, written: Written
) -> None:
    """Write to the new folder ``out``, on a thread of its own.

    ``written`` is kept up to date, since a live stream ends only by an interruption.
    Whatever cannot be written ends the run with an ``OSError`` that names the file.
    """
    folder, remaining = require_unused(out), iter(stream)
    first = next(remaining, None)  # a source that cannot be read leaves no folder behind
    if first is None:
        raise InputError("no frame could be read")
    first_pair, first_detections = first
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(_json_lines(folder))]
        if outputs.formats:
            writers.append(stack.enter_context(_formats(folder, first_detections, outputs)))
        if outputs.pictures and first_pair.time is None:
            writers.append(_pictures(folder))
        elif outputs.pictures:
            writers.append(stack.enter_context(_video(folder, first_pair, first_detections)))
        advance = stack.enter_context(progress_bar("Detecting", None))

        def write(item: tuple[FramePair, Detections]) -> None:
            pair, detections = item
            for writer in writers:
                writer(pair, detections)
            written.frames += 1
            written.objects += len(detections)
            written.truncated_frames += detections.truncated

        width, height = _size_of(first_detections)
        depth = min(max(_PIXELS_WAITING // (width * height), 1), 8)
        done = prefetch(write, itertools.chain([first], remaining), depth, workers=1)
        for _ in stack.enter_context(contextlib.closing(done)):
            advance()


@contextlib.contextmanager
def _json_lines(folder: Path) -> Iterator[FrameWriter]:
    with OutputFile(folder / "detections.jsonl") as file:

        def write(pair: FramePair, detections: Detections) -> None:
            record = {
                "frame": pair.name,
                **({} if pair.time is None else {"time": round(pair.time, 4)}),
                "cameras": pair.cameras,
                "size": detections.size,
                **({"truncated": True} if detections.truncated else {}),
                "detections": detections.as_records(),
            }
            file.write(json.dumps(record) + "\n")

        yield write


def _pictures(folder: Path) -> FrameWriter:
    def write(pair: FramePair, detections: Detections) -> None:
        picture = drawing.side_by_side(pair.visible, pair.infrared, detections.overlay())
        content = encode_image(picture, ".jpg", _PICTURE_QUALITY)
        write_output(folder / "pictures" / f"{pair.name}.jpg", content)

    return write


@contextlib.contextmanager
def _video(folder: Path, first: FramePair, first_detections: Detections) -> Iterator[FrameWriter]:
    panel = drawing.video_panel(_size_of(first_detections))
    with VideoWriter(folder / "annotated.mkv", first.rate or 1) as video:

        def write(pair: FramePair, detections: Detections) -> None:
            overlay = detections.overlay()
            picture = drawing.side_by_side(pair.visible, pair.infrared, overlay, panel=panel)
            video.write(picture, pair.time or 0)

        yield write


@contextlib.contextmanager
def _formats(folder: Path, first: Detections, outputs: Outputs) -> Iterator[FrameWriter]:
    """The result files, and the data set."""
    formats = list(dict.fromkeys(outputs.formats))
    category_ids = outputs.category_ids or number_classes(first.names, None)
    classes = ResultClasses(first.names, category_ids, first.rotated)
    images = DatasetImages(folder, outputs.main_camera, outputs.inputs, outputs.images)
    counter = itertools.count(1)
    with contextlib.ExitStack() as stack:
        result_writers, label_writers = (
            [stack.enter_context(known[name](folder, classes)) for name in formats if name in known]
            for known in (RESULT_WRITERS, LABEL_WRITERS)
        )
        if label_writers:
            write_data_yaml(folder, first.names, formats)

        def write(pair: FramePair, detections: Detections) -> None:
            # A video's frames are named by their numbers, so one that is skipped shifts no other.
            number = next(counter) if pair.time is None else int(pair.name) + 1
            results = _as_results(pair.name, number, detections, outputs.inputs.homography)
            for write_results in result_writers:
                write_results(results)
            if label_writers:
                file_name, in_image = images.save(pair, detections)
                labels = replace(
                    results,
                    boxes=_as_array(in_image.boxes),
                    corners=None,
                    size=_size_of(in_image),
                    file_name=file_name,
                )
                for write_labels in label_writers:
                    write_labels(labels)

        yield write


def _size_of(detections: Detections) -> tuple[int, int]:
    assert detections.size is not None  # a Detector's results have it
    return detections.size


def _as_array(values: torch.Tensor) -> np.ndarray:
    return values.double().numpy()


def _as_results(
    name: str, number: int, detections: Detections, homography: Homography | None
) -> FrameResults:
    in_infrared = detections.in_infrared
    corners = None
    if homography is not None and in_infrared is not detections:
        # The boxes' own outlines in the visible image, where the boxes only enclose them.
        to_visible = torch.from_numpy(np.linalg.inv(np.asarray(homography)))
        corners = _as_array(geometry.project(in_infrared.corners, to_visible))
    return FrameResults(
        name=name,
        number=number,
        boxes=_as_array(detections.boxes),
        scores=_as_array(detections.scores),
        labels=detections.labels.numpy(),
        corners=corners,
        infrared_boxes=None if in_infrared is detections else _as_array(in_infrared.boxes),
        track_ids=None if detections.track_ids is None else detections.track_ids.numpy(),
    )
