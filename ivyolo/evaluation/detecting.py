"""Running a Detector over a data set, with memory that does not grow with its images."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ivyolo._support.prefetch import prefetch
from ivyolo._support.text import some_of
from ivyolo.data.dataset import PairedDataset, Skipped
from ivyolo.data.formats.results.numbering import UNKNOWN, class_positions
from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.evaluation.matching import ranks_within
from ivyolo.inference.call_settings import IOU
from ivyolo.inference.detections import Detections
from ivyolo.inference.detector import Detector
from ivyolo.model.input_settings import ThermalLevels

EVAL_CONFIDENCE = 0.001
SHIFT = 4
MOST_DETECTIONS = 100_000  # in an image, which is twice as many as it may have labels
# A GPU's work grows with the cap, not with the boxes. So it starts lower, and repeats a cut frame.
_FIRST_CAP_ON_A_GPU = 1000
_WINDOW = 32  # frames that may share batches; processes divide the work by whole windows
_PIXELS_AT_ONCE = 12_000_000

Image = np.ndarray | None
Images = tuple[Image, Image]


def _shifted(visible: Image, infrared: Image) -> Images:
    assert infrared is not None
    return visible, np.pad(infrared, ((0, 0), (SHIFT, 0)), mode="edge")[:, :-SHIFT]


CONDITIONS: dict[str, Callable[[Image, Image], Images]] = {
    "pair": lambda visible, infrared: (visible, infrared),
    "infrared-only": lambda _, infrared: (None, infrared),
    "visible-only": lambda visible, _: (visible, None),
    "shifted": _shifted,
}


@dataclass(frozen=True)
class DetectionSettings:
    """How the Detector is run."""

    condition: str = "pair"
    iou: float = IOU
    class_agnostic: bool = False
    tile: bool | int = False
    limit: int | None = None  # for a class in an image; boxes past it are counted and dropped


class FrameOutcome(NamedTuple):
    """One frame's labels and detections, as plain arrays that processes can exchange."""

    frame: int
    corners: np.ndarray  # of its labels
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray  # positions in the detector's names
    past_limit: np.ndarray  # for each of those names, how many boxes were dropped
    truncated: bool  # whether it had more than MOST_DETECTIONS


class _Loaded(NamedTuple):
    frame: int
    images: Images
    corners: np.ndarray


def detect_frames(
    detector: Detector,
    dataset: PairedDataset,
    settings: DetectionSettings,
    share: tuple[int, int] = (0, 1),
) -> tuple[list[FrameOutcome], list[Skipped]]:
    """Run on the frames of one process. ``share`` is its rank and the number of processes."""
    rank, processes = share
    skipped: list[Skipped] = []

    def read(index: int) -> _Loaded | Skipped:
        try:
            visible, infrared, corners = dataset.read(dataset.frames[index])
        except BrokenImageError as error:
            return Skipped("broken image", str(error))
        return _Loaded(index, CONDITIONS[settings.condition](visible, infrared), corners)

    def read_group(indices: list[int]) -> list[_Loaded]:
        items = list(prefetch(read, indices, len(indices)))
        skipped.extend(item for item in items if isinstance(item, Skipped))
        return [item for item in items if isinstance(item, _Loaded)]

    starts = range(rank * _WINDOW, len(dataset), processes * _WINDOW)
    windows = (range(start, min(start + _WINDOW, len(dataset))) for start in starts)
    groups = itertools.chain.from_iterable(_groups(dataset, window) for window in windows)
    outcomes = []
    for group in prefetch(read_group, groups, depth=1, workers=1):
        outcomes += _detect_group(detector, group, settings)
        group.clear()  # frees its images before the next group is read
    return outcomes, skipped


def _groups(dataset: PairedDataset, indices: range) -> Iterator[list[int]]:
    """Runs of frames that are few enough, or small enough, to be in memory together."""
    group: list[int] = []
    pixels = 0
    for index in indices:
        try:
            placement = dataset.placement(dataset.frames[index])
        except BrokenImageError:
            placement = None  # reading the frame reports it
        own_pixels = placement.size[0] * placement.size[1] if placement else 0
        if group and pixels + own_pixels > _PIXELS_AT_ONCE:
            yield group
            group, pixels = [], 0
        group.append(index)
        pixels += own_pixels
    yield group


def _detect_group(
    detector: Detector, group: Sequence[_Loaded], settings: DetectionSettings
) -> list[FrameOutcome]:
    def detect(items: Sequence[_Loaded], cap: int) -> list[Detections]:
        # The data set has already registered the images and set their levels.
        return detector(
            [item.images[0] for item in items],
            [item.images[1] for item in items],
            confidence=EVAL_CONFIDENCE,
            iou=settings.iou,
            max_detections=cap,
            homography=False,
            thermal=ThermalLevels(),
            class_agnostic=settings.class_agnostic,
            tile=settings.tile,
            warn_truncated=False,
        )

    first_cap = _first_cap(detector)
    outcomes = []
    for item, detections in zip(group, detect(group, first_cap), strict=True):
        cap = first_cap
        while detections.truncated and cap < MOST_DETECTIONS:
            cap = min(4 * cap, MOST_DETECTIONS)
            (detections,) = detect([item], cap)
        outcomes.append(_outcome(item, detections, settings.limit))
    return outcomes


def _first_cap(detector: Detector) -> int:
    return MOST_DETECTIONS if detector.engine.device.type == "cpu" else _FIRST_CAP_ON_A_GPU


def _outcome(item: _Loaded, detections: Detections, limit: int | None) -> FrameOutcome:
    labels = detections.labels.numpy()
    kept = np.ones(len(labels), bool)
    if limit is not None:
        by_class = np.argsort(labels, kind="stable")  # detections come best first
        kept[by_class] = ranks_within(labels[by_class]) < limit
    return FrameOutcome(
        frame=item.frame,
        corners=item.corners,
        boxes=detections.boxes.numpy()[kept],
        scores=detections.scores.numpy()[kept],
        labels=labels[kept],
        past_limit=np.bincount(labels[~kept], minlength=len(detections.names)),
        truncated=detections.truncated,
    )


class Tables(NamedTuple):
    """All that is scored."""

    ground_truth: GroundTruth
    predictions: PredictionTable
    notes: list[str]
    past_limit: int = 0  # predictions that were dropped for the protocol's limit


def to_tables(
    dataset: PairedDataset, outcomes: Sequence[FrameOutcome], names: Sequence[str]
) -> Tables:
    """Join the frames' outcomes. The detector's classes, ``names``, are matched by name."""
    if not outcomes:
        raise InputError(f"{dataset.frames[0].path}: neither it nor any other frame can be read")
    outcomes = sorted(outcomes, key=lambda outcome: outcome.frame)
    frames = [dataset.frames[outcome.frame] for outcome in outcomes]
    ground_truth = GroundTruth.of(dataset, frames, [outcome.corners for outcome in outcomes])
    positions = class_positions(names, dataset)
    predictions = PredictionTable(
        images=np.repeat(np.arange(len(outcomes)), [len(outcome.scores) for outcome in outcomes]),
        labels=positions[np.concatenate([outcome.labels for outcome in outcomes])],
        scores=np.concatenate([outcome.scores for outcome in outcomes], dtype=np.float64),
        boxes=np.concatenate([outcome.boxes for outcome in outcomes], dtype=np.float64),
    )

    notes = []
    if missing := [dataset.names[label] for label in np.setdiff1d(ground_truth.labels, positions)]:
        notes.append(f"The model has no class {some_of(missing)}, so those objects are missed")
    if extra := [name for name, at in zip(names, positions, strict=True) if at == UNKNOWN]:
        notes.append(f"The data set has no class {some_of(extra)}, so those boxes were left out")
        predictions = predictions[predictions.labels != UNKNOWN]
    if truncated := sum(outcome.truncated for outcome in outcomes):
        notes.append(f"In {truncated} images only the best {MOST_DETECTIONS} boxes were scored")
    past_limit = sum(outcome.past_limit[positions != UNKNOWN].sum() for outcome in outcomes)
    return Tables(ground_truth, predictions, notes, int(past_limit))


def require_a_common_class(names: Sequence[str], dataset: PairedDataset) -> None:
    """Refuse a detector that can find none of the data set's classes."""
    if (class_positions(names, dataset) == UNKNOWN).all():
        raise InputError(
            f"the model: its classes ({some_of(names)}) have no name in common with the data"
            f" set's ({some_of(dataset.names)}); set `names` in its YAML file"
        )
