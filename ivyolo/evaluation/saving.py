"""Saving the predictions that were scored, in the images, classes and pixels of their labels."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ivyolo.data.dataset import PairedDataset, class_key
from ivyolo.data.formats.results.writing import (
    RESULT_WRITERS,
    FrameResults,
    ResultClasses,
    number_classes,
)
from ivyolo.data.tables import GroundTruth, has_coco_ids, order_by_id
from ivyolo.errors import InputError
from ivyolo.evaluation.detecting import Tables
from ivyolo.inference.detector import Detector
from ivyolo.inference.output import category_ids_of

FORMATS = ("coco", "dota", "kaist")


def check_formats(formats: Sequence[str], dataset: PairedDataset) -> None:
    """Refuse a format that would not score the same when read back."""
    if "kaist" in formats and (len(dataset.names) != 1 or dataset.rotated):
        raise InputError("the kaist format holds upright boxes of one class, unlike this data set")


def save_predictions(
    folder: Path,
    formats: Sequence[str],
    dataset: PairedDataset,
    tables: Tables,
    detector: Detector | None,
) -> None:
    """``dataset`` is the whole split, of which ``tables`` may cover a part."""
    ground_truth, predictions = tables.ground_truth, tables.predictions
    rotated = dataset.rotated or bool(predictions.boxes[:, 4].any())
    classes = ResultClasses(dataset.names, _category_ids(dataset, detector), rotated)
    predictions = predictions.mapped(_to_file_pixels(dataset, ground_truth), rotated)
    order = np.argsort(predictions.images, kind="stable")
    ends = np.cumsum(np.bincount(predictions.images, minlength=len(ground_truth.frames)))
    numbers = {id(dataset.frames[at]): n for n, at in enumerate(order_by_id(dataset.frames), 1)}
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(RESULT_WRITERS[name](folder, classes))
            for name in dict.fromkeys(formats)
        ]
        for frame, rows in zip(ground_truth.frames, np.split(order, ends[:-1]), strict=True):
            in_frame = predictions[rows]
            results = FrameResults(
                name=frame.name,
                number=numbers[id(frame)],
                boxes=in_frame.boxes,
                scores=in_frame.scores,
                labels=in_frame.labels,
                image_id=frame.annotation.image_id,
                corners=in_frame.corners,
            )
            for write in writers:
                write(results)


def _category_ids(dataset: PairedDataset, detector: Detector | None) -> list[int | str]:
    """Those of the COCO label file, or else those that ``predict`` writes."""
    stated: dict[str, int | str] = {}
    if dataset.category_ids and has_coco_ids(dataset.frames):
        # Of several ids for one class, the first is used.
        for number, label in reversed(list(dataset.category_ids.items())):
            if label >= 0:
                stated[dataset.names[label]] = number
    elif detector is not None:
        keys = map(class_key, detector.names)
        stated = dict(zip(keys, category_ids_of(detector), strict=True))
    return number_classes(dataset.names, stated)


def _to_file_pixels(dataset: PairedDataset, ground_truth: GroundTruth) -> np.ndarray:
    """For each frame, the map into the image that was labelled.

    Under a homography it is the infrared image, since a warp would enlarge upright boxes.
    """
    matrices = []
    for frame in ground_truth.frames:
        placement = dataset.placement(frame)
        if placement is None:
            matrices.append(np.eye(3))
            continue
        warped = dataset.homography is not None and "infrared" in placement.from_file
        camera = "infrared" if warped else placement.labelled_camera
        matrices.append(np.linalg.inv(placement.from_file[camera]))
    return np.stack(matrices)
