"""Scoring weights, or a detector's result file, on a data set."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ivyolo._support.files import AnyPath, require_unused, write_json
from ivyolo._support.text import some_of
from ivyolo.data.dataset import PairedDataset, Skipped, report
from ivyolo.data.formats.annotation import Kind
from ivyolo.data.formats.results.numbering import UNKNOWN, class_positions
from ivyolo.data.formats.results.reading import PIXELS, read_results
from ivyolo.data.identity import TrainedOn
from ivyolo.data.opening import open_dataset, open_labels
from ivyolo.data.tables import GroundTruth
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.evaluation.detecting import (
    CONDITIONS,
    DetectionSettings,
    Tables,
    detect_frames,
    require_a_common_class,
    to_tables,
)
from ivyolo.evaluation.figures import save_figures
from ivyolo.evaluation.protocols import check_protocol, detection_limit, score
from ivyolo.evaluation.saving import FORMATS, check_formats, save_predictions
from ivyolo.evaluation.scores import Scores
from ivyolo.imaging.files import read_size
from ivyolo.inference.call_settings import IOU
from ivyolo.inference.detector import Detector
from ivyolo.model.input_settings import InputSettings, ThermalLevels

log = logging.getLogger(__name__)


def evaluate(
    weights: AnyPath | Detector | None = None,
    data: AnyPath | PairedDataset | None = None,
    *,
    detections: AnyPath | None = None,
    protocol: str = "coco",
    split: str = "val",
    subset: AnyPath | Sequence[AnyPath] | None = None,
    classes: Sequence[str] | None = None,
    max_detections: int | None = None,
    condition: str = "pair",
    iou: float = IOU,
    class_agnostic: bool = False,
    tile: bool | int = False,
    cameras: str | None = None,
    homography: Any = None,
    thermal: Any = None,
    pixels: str | None = None,
    out: AnyPath | None = None,
    save: Sequence[str] = (),
) -> Scores:
    """Score ``weights`` (a file or a Detector), or a result file of ``detections``, on ``data``.

    ``subset`` is a pattern for frames' names, a file that lists frames, or a list of those, and
    ``classes`` are the names of the classes to score. ``max_detections`` limits a class in an
    image. A new folder ``out`` gets the scores, the charts, and the detections in each format of
    ``save``. Whatever was left out or assumed is logged, and listed in the scores' ``notes``.

    For weights, ``condition`` is ``pair``, ``infrared-only``, ``visible-only``, or ``shifted`` for
    an infrared image 4 pixels to the right. ``iou``, ``class_agnostic`` and ``tile`` are the
    Detector's. ``cameras``, ``homography`` and ``thermal`` default to those of the weights.

    A result file needs only labels. ``pixels`` says which image its boxes are in: ``visible``,
    ``infrared``, or ``cropped`` for DroneVehicle without its margin.
    """
    settings = DetectionSettings(condition, iou, class_agnostic, tile)
    save = [save] if isinstance(save, str) else save
    check_protocol(protocol)
    if data is None or (weights is None) == (detections is None):
        raise InputError("give a data set, and either weights or detections")
    if condition not in CONDITIONS:
        raise InputError(f"condition must be one of {', '.join(CONDITIONS)}, not {condition!r}")
    if weights is None and (settings != DetectionSettings() or thermal):
        raise InputError(
            "condition, iou, class_agnostic, tile and thermal levels say how weights are run, and"
            " do nothing to a result file"
        )
    if pixels is not None and (weights is not None or pixels not in PIXELS):
        raise InputError(f"pixels is for a result file, and one of {', '.join(PIXELS)}")
    if not set(save) <= set(FORMATS) or (save and out is None):
        raise InputError(f"save needs an output folder, and takes {', '.join(FORMATS)}")
    if max_detections is not None and max_detections < 1:
        raise InputError(f"max_detections must be at least 1, not {max_detections}")
    folder = None if out is None else require_unused(out)

    detector = weights if isinstance(weights, Detector | None) else Detector.load(weights)
    dataset = _open(data, split, detector, cameras, homography, thermal)
    check_formats(save, dataset)
    wanted = None if classes is None else _wanted_classes(classes, dataset)
    part = dataset if subset is None else dataset.subset(subset)
    limit = detection_limit(protocol, max_detections)
    if detector is None:
        assert detections is not None
        tables = _read(Path(detections), dataset, part, pixels)
    else:
        # Saved detections may be scored by another protocol later, so they are all kept.
        keeps_all = bool(save) or wanted is not None
        tables = _detect(detector, part, replace(settings, limit=None if keeps_all else limit))

    scored = tables if wanted is None else _only_classes(tables, wanted)
    scores = score(
        scored.ground_truth, scored.predictions, protocol, max_detections, scored.past_limit
    )
    notes = tables.notes + _doubts(scored, scores, limit)
    if detector is not None:
        notes += _training_frames(detector, part)
    for note in notes:
        log.warning("%s", note)
    if unread := len(part) - len(scored.ground_truth.frames):  # they were logged by name
        notes.append(f"{unread} frames could not be read, and were not scored")
    scores = replace(scores, notes=notes + scores.notes)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "scores.json", scores.as_dict())
        save_figures(folder, scores, scored.ground_truth, scored.predictions)
        if save:
            save_predictions(folder, save, dataset, tables, detector)
    return scores


def score_detector(
    detector: Detector,
    dataset: PairedDataset,
    *,
    share: tuple[int, int] = (0, 1),
    gather: Callable[[Any], list[Any]] = lambda value: [value],
    tile: bool | int = False,
) -> tuple[Scores, list[Skipped]]:
    """The scores that ``evaluate`` gives by default, and the frames that could not be read.

    For training: ``share`` is this process's rank and the number of processes, and ``gather``
    collects a value from each of them. Nothing is logged.
    """
    require_a_common_class(detector.names, dataset)
    settings = DetectionSettings(tile=tile, limit=detection_limit("coco", None))
    shares = gather(detect_frames(detector, dataset, settings, share))
    outcomes = [outcome for own_outcomes, _ in shares for outcome in own_outcomes]
    tables = to_tables(dataset, outcomes, detector.names)
    scores = score(tables.ground_truth, tables.predictions, already_cut=tables.past_limit)
    skipped = [item for _, own_skipped in shares for item in own_skipped]
    return replace(scores, notes=tables.notes + scores.notes), skipped


def _open(
    data: AnyPath | PairedDataset,
    split: str,
    detector: Detector | None,
    cameras: str | None,
    homography: Any,
    thermal: Any,
) -> PairedDataset:
    """The split, with images read as they were in training unless something else is stated."""
    if isinstance(data, PairedDataset):
        if cameras or homography is not None or thermal:
            raise InputError("give cameras, homography and thermal to open_dataset instead")
        return data if detector is None else _with_settings(data, detector.input_settings)
    if detector is None:
        return open_labels(data, split, homography=homography, cameras=cameras)
    return open_dataset(
        data,
        split,
        cameras=cameras or (None if detector.cameras == "both" else detector.cameras),
        homography=homography,
        default_homography=detector.input_settings.homography,
        thermal=detector.input_settings.thermal.updated(thermal),
        trained_on=detector.trained_on,
    )


def _with_settings(dataset: PairedDataset, stored: InputSettings) -> PairedDataset:
    """An open data set, with the weights' settings wherever it was opened with none."""
    if dataset.thermal == ThermalLevels():
        dataset = replace(dataset, thermal=stored.thermal)
    paths = dataset.frames[0].paths.values()
    if dataset.homography is None and stored.homography and len(paths) == 2:
        visible_size, infrared_size = map(read_size, paths)
        if stored.homography.fits(visible_size, infrared_size):
            dataset = replace(dataset, homography=stored.homography)
    return dataset


def _detect(detector: Detector, dataset: PairedDataset, settings: DetectionSettings) -> Tables:
    require_a_common_class(detector.names, dataset)
    if dataset.cameras != "both" and settings.condition not in ("pair", f"{dataset.cameras}-only"):
        raise InputError(
            f"condition {settings.condition} needs more than the {dataset.cameras} camera's images"
        )
    outcomes, skipped = detect_frames(detector, dataset, settings)
    report(skipped)
    tables = to_tables(dataset, outcomes, detector.names)
    if dataset.held_out and detector.trained_on is None:
        tables.notes.append(
            "These weights do not record their training frames, and the data set has no validation"
            " split of its own. If they were trained on it and it has changed since, some of these"
            " frames are training frames; --subset takes a list of the frames to score"
        )
    return tables


def _read(path: Path, dataset: PairedDataset, part: PairedDataset, pixels: str | None) -> Tables:
    frames, corners, skipped = [], [], []
    for frame in part.frames:
        try:
            corners.append(part.corners(frame))
            frames.append(frame)
        except BrokenImageError as error:
            skipped.append(Skipped("broken image", str(error)))
    report(skipped)
    if not frames:
        raise InputError(f"{part.frames[0].path}: neither it nor any other frame can be read")
    ground_truth = GroundTruth.of(part, frames, corners)
    predictions, notes = read_results(path, dataset, ground_truth, pixels)
    return Tables(ground_truth, predictions, notes)


def _wanted_classes(classes: Sequence[str], dataset: PairedDataset) -> np.ndarray:
    names = [classes] if isinstance(classes, str) else list(map(str, classes))
    positions = class_positions(names, dataset)
    if not names or UNKNOWN in positions:
        raise InputError(
            f"classes must be among the data set's ({some_of(dataset.names)}), not {some_of(names)}"
        )
    return np.unique(positions)


def _only_classes(tables: Tables, wanted: np.ndarray) -> Tables:
    """As if the data set had no other classes than those at the rising positions ``wanted``."""
    ground_truth = tables.ground_truth[np.isin(tables.ground_truth.labels, wanted)]
    predictions = tables.predictions[np.isin(tables.predictions.labels, wanted)]
    return tables._replace(
        ground_truth=replace(
            ground_truth,
            names=[ground_truth.names[label] for label in wanted],
            labels=np.searchsorted(wanted, ground_truth.labels),
        ),
        predictions=replace(predictions, labels=np.searchsorted(wanted, predictions.labels)),
    )


def _training_frames(detector: Detector, dataset: PairedDataset) -> list[str]:
    if detector.trained_on is None:
        return []
    known = TrainedOn.from_json(detector.trained_on).recognises(dataset)
    names = [frame.name for frame in itertools.compress(dataset.frames, known)]
    if not names:
        return []
    return [
        f"The weights were trained on {len(names)} of these frames ({some_of(names)}), which"
        " inflates the scores"
    ]


def _doubts(tables: Tables, scores: Scores, limit: int | None) -> list[str]:
    """Signs that the scores are low for another reason than the detector."""
    ground_truth, notes = tables.ground_truth, []
    objects = ground_truth[ground_truth.kinds == Kind.OBJECT]
    groups = objects.images * len(objects.names) + objects.labels
    most = np.unique(groups, return_counts=True)[1].max(initial=0)
    if limit is not None and most > limit:
        notes.append(
            f"An image has {most} objects of one class, but only {limit} detections of a class are"
            " scored in it; raise --max-detections"
        )
    if not scores.classes:
        notes.append(f"No object counts under the {scores.protocol} protocol")
    recalls = [figures["recall"] for figures in scores.classes.values()]
    if len(tables.predictions) and recalls and not any(recalls):
        notes.append("No detection matches a label. Are both for the same images, and in pixels?")
    return notes
