"""Scoring weights, or a detector's result file, on a data set."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ivyolo._support.files import AnyPath, require_unused, write_json
from ivyolo._support.prefetch import prefetch
from ivyolo.data.dataset import Frame, PairedDataset, Skipped, report
from ivyolo.data.formats.results import FORMATS, read_results, write_results
from ivyolo.data.opening import open_dataset, open_labels
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.evaluation import GroundTruth, PredictionTable, Scores, score
from ivyolo.evaluation.figures import save_figures
from ivyolo.evaluation.protocols import check_protocol
from ivyolo.inference.detector import IOU, MAX_DETECTIONS, Detector

EVAL_CONFIDENCE = 0.001
SHIFT = 4
_WINDOW = 32  # frames that may share batches; processes divide the work by whole windows

Images = tuple[np.ndarray | None, np.ndarray | None]


def _shifted(visible: np.ndarray, infrared: np.ndarray) -> Images:
    return visible, np.pad(infrared, ((0, 0), (SHIFT, 0)), mode="edge")[:, :-SHIFT]


CONDITIONS: dict[str, Callable[[np.ndarray, np.ndarray], Images]] = {
    "pair": lambda visible, infrared: (visible, infrared),
    "infrared-only": lambda _, infrared: (None, infrared),
    "visible-only": lambda visible, _: (visible, None),
    "shifted": _shifted,
}


class Outcome(NamedTuple):
    """One frame's labels and detections, as plain arrays."""

    frame: int
    corners: np.ndarray
    rows: np.ndarray  # box, score and the detector's label


def detect_all(
    detector: Detector,
    dataset: PairedDataset,
    condition: str = "pair",
    share: tuple[int, int] = (0, 1),
    **settings: Any,
) -> tuple[list[Outcome], list[Skipped]]:
    """Run on process ``share[0]``'s part of the frames, of ``share[1]`` parts."""

    def read(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | Skipped:
        try:
            return dataset.read(dataset.frames[index])
        except BrokenImageError as error:
            return Skipped("broken image", str(error))

    indices = [i for i in range(len(dataset)) if i // _WINDOW % share[1] == share[0]]
    loaded = zip(indices, prefetch(read, indices, _WINDOW), strict=True)
    outcomes, skipped = [], []
    while window := [item for _, item in zip(range(_WINDOW), loaded, strict=False)]:
        skipped += [item for _, item in window if isinstance(item, Skipped)]
        good = [(index, item) for index, item in window if not isinstance(item, Skipped)]
        pairs = [CONDITIONS[condition](*item[:2]) for _, item in good]
        found = detector([p[0] for p in pairs], [p[1] for p in pairs], EVAL_CONFIDENCE, **settings)
        for (index, item), own in zip(good, found, strict=True):
            rows = np.column_stack((own.boxes.numpy(), own.scores.numpy(), own.labels.numpy()))
            outcomes.append(Outcome(index, item[2], rows))
    return outcomes, skipped


def tabulate(
    dataset: PairedDataset, outcomes: Sequence[Outcome], names: Sequence[str]
) -> tuple[GroundTruth, PredictionTable]:
    """Classes go by name. A detection of a class that the data set lacks is left out."""
    if not outcomes:
        raise InputError(f"{dataset.frames[0].visible}: neither it nor any other pair can be read")
    outcomes = sorted(outcomes, key=lambda outcome: outcome.frame)
    frames = [dataset.frames[outcome.frame] for outcome in outcomes]
    truth = GroundTruth.of(dataset, frames, [outcome.corners for outcome in outcomes])
    rows = np.concatenate([outcome.rows for outcome in outcomes])
    images = np.repeat(np.arange(len(outcomes)), [len(outcome.rows) for outcome in outcomes])
    labels = truth.positions_of(names, "the model")[rows[:, 6].astype(np.int64)]
    return truth, PredictionTable(images, labels, rows[:, 5], rows[:, :5])[labels >= 0]


def _labels_alone(dataset: PairedDataset) -> GroundTruth:
    frames: Sequence[Frame] = dataset.frames
    return GroundTruth.of(dataset, frames, [dataset.corners(frame) for frame in frames])


def evaluate(
    weights: AnyPath | Detector | None = None,
    data: AnyPath | PairedDataset | None = None,
    *,
    detections: AnyPath | None = None,
    protocol: str = "coco",
    split: str = "val",
    max_detections: int | None = None,
    condition: str = "pair",
    iou: float = IOU,
    homography: Any = None,
    out: AnyPath | None = None,
    save: Sequence[str] = (),
) -> Scores:
    """Score ``weights`` (a file or a Detector), or a result file of ``detections``, on ``data``.

    A result file needs only labels. ``condition`` is ``pair``, ``infrared-only``, ``visible-only``,
    or ``shifted`` for an infrared image 4 pixels to the right. A new folder ``out`` gets the
    scores, the curves, the confusion matrix, and the detections in each format of ``save``.
    """
    check_protocol(protocol)
    if data is None or (weights is None) == (detections is None):
        raise InputError("give a data set, and either weights or detections")
    if condition not in CONDITIONS or (detections and condition != "pair"):
        raise InputError(f"condition is for weights, and one of {', '.join(CONDITIONS)}")
    if not set(save) <= set(FORMATS) or (save and out is None):
        raise InputError(f"save needs an output folder, and takes {', '.join(FORMATS)}")
    if max_detections is not None and max_detections < 1:
        raise InputError(f"max_detections must be at least 1, not {max_detections}")
    if out is not None:
        require_unused(out)

    if not isinstance(weights, Detector | None):
        weights = Detector.load(weights)
    if not isinstance(data, PairedDataset):
        data = (open_dataset if weights else open_labels)(data, split, homography=homography)
    if "kaist" in save and len(data.names) != 1:
        raise InputError("the kaist format holds one class, and this data set has several")
    if weights is None:
        assert detections is not None
        truth = _labels_alone(data)
        found = read_results(detections, truth)
    else:
        limit = max(MAX_DETECTIONS, max_detections or 0)
        outcomes, skipped = detect_all(weights, data, condition, iou=iou, max_detections=limit)
        report(skipped)
        truth, found = tabulate(data, outcomes, weights.names)
    scores = score(truth, found, protocol, max_detections)

    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        write_json(Path(out, "scores.json"), scores.as_dict())
        save_figures(Path(out), scores, truth, found)
        for result_format in dict.fromkeys(save):
            write_results(Path(out), result_format, truth, found)
    return scores
