"""From a result file to predictions in a data set's images, classes and pixels.

Files rarely say whether their classes count from 0 or from 1, or which image's pixels they are in.
Where several readings are possible, the labels decide, and a note says which was taken.
"""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ivyolo import ops
from ivyolo._support.text import some_of
from ivyolo.data.dataset import PairedDataset, Placement
from ivyolo.data.formats.results.numbering import (
    UNKNOWN,
    Numbering,
    class_numberings,
    image_numberings,
)
from ivyolo.data.formats.results.parsing import References, ResultFile, parse
from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.errors import InputError

PIXELS = {
    "visible": "the visible images' pixels",
    "infrared": "the infrared images' pixels",
    "cropped": "the pixels that are left after cutting off the margin",
}
_FRAMES_TRIED = 50
_BOXES_TRIED = 500  # in a frame


class _Pixels(NamedTuple):
    name: str
    to_common: np.ndarray  # [frames, 3, 3]: into the frame that the ground truth is in


class _Reading(NamedTuple):
    images: Numbering
    classes: Numbering
    pixels: _Pixels


def read_results(
    path: Path, dataset: PairedDataset, ground_truth: GroundTruth, pixels: str | None = None
) -> tuple[PredictionTable, list[str]]:
    """The predictions for the frames of ``ground_truth``, which are some or all of ``dataset``'s.

    Also returns notes on how the file was read and on what was left out.
    """
    file = parse(path)
    placements = [dataset.placement(frame) for frame in ground_truth.frames]
    images = image_numberings(file, dataset)
    classes = class_numberings(file, dataset)
    frames = _pixel_options(file, placements, pixels)
    scored = {id(frame): position for position, frame in enumerate(ground_truth.frames)}
    # Its last two entries serve UNKNOWN and UNUSED.
    to_scored = np.array([scored.get(id(frame), -1) for frame in dataset.frames] + [-1, -1])

    readings = list(map(_Reading._make, itertools.product(images, classes, frames)))
    reading = readings[0]
    if len(readings) > 1:
        reading = _best_reading(readings, file, ground_truth, to_scored)
    notes = [
        *_unknown_images(file, reading.images, len(dataset)),
        *_unknown_classes(file, reading.classes, dataset.names),
    ]
    notes += _merged_images(file, reading.images, dataset)
    missing = np.setdiff1d(ground_truth.labels, reading.classes.positions)
    if file.format == "dota" and len(missing):
        names = some_of([dataset.names[label] for label in missing])
        notes.append(f"{path}: has no file for {names}, so those objects are missed")
    if not file.scores:
        notes.append(f"{path}: holds no detections")
    if len(images) > 1:
        notes.append(f"{path}: image_id was read as {reading.images.meaning}")
    if len(classes) > 1:
        notes.append(f"{path}: category_id was read as {reading.classes.meaning}")
    if len(frames) > 1:
        notes.append(
            f"{path}: boxes were read in {PIXELS[reading.pixels.name]}, which fit the labels best;"
            " --pixels states it"
        )
    return _predictions(file, reading, to_scored, ground_truth.rotated), notes


def _pixel_options(
    file: ResultFile, placements: Sequence[Placement | None], stated: str | None
) -> list[_Pixels]:
    """The frames of reference that differ on this data set, that of the labels first."""
    identity = np.broadcast_to(np.eye(3), (len(placements), 3, 3))
    known = [placement for placement in placements if placement is not None]
    if not known:  # labels alone, whose pixels are all there is
        names = ["visible", "infrared"] if file.infrared_rows else ["visible"]
        return [_Pixels(name, identity) for name in ([stated] if stated else names)]
    options = {
        camera: np.stack([placement.from_file[camera] for placement in known])
        for camera in dict.fromkeys([known[0].labelled_camera, *known[0].from_file])
        if camera in known[0].from_file
    }
    if "infrared" in options and len(file.infrared_rows) == len(file.scores) > 0:
        stated = stated or "infrared"
    options["cropped"] = identity
    if stated is not None:
        if stated not in options:
            raise InputError(f"pixels is {stated}, but the data set has no such images")
        return [_Pixels(stated, options[stated])]
    distinct: list[_Pixels] = []
    for name, matrices in options.items():
        if not any(np.array_equal(matrices, other.to_common) for other in distinct):
            distinct.append(_Pixels(name, matrices))
    return distinct


def _predictions(
    file: ResultFile,
    reading: _Reading,
    to_scored: np.ndarray,
    rotated: bool,
    only_frames: np.ndarray | None = None,
) -> PredictionTable:
    images = to_scored[reading.images.positions][np.asarray(file.images.rows)]
    labels = reading.classes.positions[np.asarray(file.classes.rows)]
    rows = (images >= 0) & (labels >= 0)
    if only_frames is not None:
        rows &= np.isin(images, only_frames)
    scores = np.asarray(file.scores)[rows]
    shapes = file.shape_array(infrared=reading.pixels.name == "infrared")[rows]
    if file.format == "dota":
        table = PredictionTable.of_corners(images[rows], labels[rows], scores, shapes, rotated=True)
    else:
        table = PredictionTable(images[rows], labels[rows], scores, shapes)
    return table.mapped(reading.pixels.to_common, rotated)


def _best_reading(
    readings: Sequence[_Reading], file: ResultFile, ground_truth: GroundTruth, to_scored: np.ndarray
) -> _Reading:
    """The one that fits best. A numbering other than the first must fit twice as well."""
    labelled = np.unique(ground_truth.images)
    frames = labelled[:: max(1, len(labelled) // _FRAMES_TRIED)]

    def merit(reading: _Reading) -> float:
        predictions = _predictions(file, reading, to_scored, ground_truth.rotated, frames)
        usual = reading.images is readings[0].images and reading.classes is readings[0].classes
        return _fit(predictions, ground_truth, frames) * (2 if usual else 1)

    return max(readings, key=merit)


def _fit(predictions: PredictionTable, ground_truth: GroundTruth, frames: np.ndarray) -> float:
    """The summed IoU of the labels that a frame's most confident predictions find."""
    total = 0.0
    for frame in frames:
        labelled = np.flatnonzero(ground_truth.images == frame)
        in_frame = predictions[predictions.images == frame]
        best = in_frame[np.argsort(-in_frame.scores)[: min(len(labelled), _BOXES_TRIED)]]
        iou = ops.box_iou_rotated(
            torch.from_numpy(best.boxes), torch.from_numpy(ground_truth.boxes[labelled])
        ).numpy()
        same_class = best.labels[:, None] == ground_truth.labels[labelled]
        total += (iou * (same_class & (iou >= 0.5))).max(0, initial=0).sum()
    return total


def _unknown(references: References, numbering: Numbering) -> tuple[Mapping[int, str], int]:
    """The unknown references by their codes, and the number of detections that have them."""
    distinct = references.distinct()
    codes = np.flatnonzero(numbering.positions == UNKNOWN)
    count = int(np.isin(np.asarray(references.rows), codes).sum())
    return {code: str(distinct[code]) for code in codes.tolist()}, count


def _unknown_images(file: ResultFile, numbering: Numbering, frames: int) -> list[str]:
    """An unknown number puts all the numbers in doubt, so it is an error. Names are counted."""
    unknown, count = _unknown(file.images, numbering)
    if not unknown:
        return []
    code, name = next(iter(unknown.items()))
    place = file.images.first_seen[code]
    if file.format == "kaist":
        raise InputError(f"{place}: image {name} is not from 1 to {frames}")
    reference = file.images.distinct()[code]
    is_number = reference.name is None and not isinstance(reference.number, str)
    if is_number or len(unknown) == len(numbering.positions):
        raise InputError(f"{place}: image {name} is not in this split of the data set")
    return [
        f"{file.path}: {count} detections were left out, as this split lacks their"
        f" {len(unknown)} images ({some_of(list(unknown.values()))})"
    ]


def _merged_images(file: ResultFile, numbering: Numbering, dataset: PairedDataset) -> list[str]:
    """Two images that stand for one frame, such as day/1 and night/1, add false positives."""
    first_names: dict[int, str] = {}
    for reference, frame in zip(file.images.distinct(), numbering.positions.tolist(), strict=True):
        first = first_names.setdefault(frame, str(reference))
        if frame != UNKNOWN and first != str(reference):
            name = dataset.frames[frame].name
            return [f"{file.path}: both {first} and {reference} were taken for the frame {name}"]
    return []


def _unknown_classes(file: ResultFile, numbering: Numbering, names: Sequence[str]) -> list[str]:
    """As for images: an unknown number is an error, and unknown names are counted."""
    unknown, count = _unknown(file.classes, numbering)
    distinct = file.classes.distinct()
    for code, number in unknown.items():
        if distinct[code].name is None:
            raise InputError(
                f"{file.classes.first_seen[code]}: category_id {number} is none of the data set's"
                f" {len(names)} classes, read as {numbering.meaning}"
            )
    listed = some_of(list(unknown.values()))
    if unknown and len(unknown) == len(distinct):
        raise InputError(
            f"{file.path}: its classes ({listed}) have no name in common with the data set's"
            f" ({some_of(names)}); set `names` in its YAML file"
        )
    if not count:
        return []
    return [f"{file.path}: {count} detections were left out, as the data set has no class {listed}"]
