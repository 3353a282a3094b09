"""Curves and the confusion matrix, as charts and as numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ivyolo._support.charts import chart
from ivyolo._support.files import write_json
from ivyolo.data.formats.annotation import Kind
from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.evaluation.curves import FALSE_POSITIVES_PER_IMAGE, RECALLS
from ivyolo.evaluation.matcher import Matcher
from ivyolo.evaluation.matching import match
from ivyolo.evaluation.overlaps import with_coverage
from ivyolo.evaluation.scores import Scores
from ivyolo.imaging.lettering import text_mask
from ivyolo.inference.call_settings import CONFIDENCE

_MOST_CLASSES_NAMED = 20
_LONGEST_NAME = 24
_TEXT_PIXELS, _TEXT_POINTS = 28, 12


def confusion_matrix(ground_truth: GroundTruth, predictions: PredictionTable) -> np.ndarray:
    """Counts by ``[true class, detected class]`` at IoU 0.5, with background as the last class.

    It is of the predictions that the Detector gives at its default confidence.
    """
    predictions = predictions[predictions.scores > CONFIDENCE]
    predictions = predictions[np.lexsort((-predictions.scores, predictions.images))]
    if not ground_truth.rotated:
        predictions = predictions.upright()
    # Classes are hidden from the matcher, which then keeps the order above.
    matcher = Matcher.of(
        replace(ground_truth, names=[""], labels=np.zeros_like(ground_truth.labels)),
        replace(predictions, labels=np.zeros_like(predictions.labels)),
    )
    counted, regions = ground_truth.kinds == Kind.OBJECT, ground_truth.kinds == Kind.REGION
    pairs = with_coverage(matcher.pairs, predictions, ground_truth, regions)
    matches = match(pairs, matcher.groups, np.array([0.5]), counted[:, None], regions)
    matched = np.full(len(predictions), -1)
    matched[matches.predictions] = matches.ground_truths[:, 0, 0]

    background = len(ground_truth.names)
    matrix = np.zeros((background + 1, background + 1), np.int64)
    # Index -1, for no match, reaches the appended entries.
    true_labels = np.append(ground_truth.labels, background)[matched]
    scored = np.append(counted, True)[matched]
    np.add.at(matrix, (true_labels[scored], predictions.labels[scored]), 1)
    missed = np.setdiff1d(np.flatnonzero(counted), matched)
    np.add.at(matrix[:, background], ground_truth.labels[missed], 1)
    return matrix


def save_figures(
    folder: Path, scores: Scores, ground_truth: GroundTruth, predictions: PredictionTable
) -> None:
    """Write the charts, and their numbers as ``figures.json``."""
    title = f"IoU 0.5, {scores.protocol} protocol"
    with chart(folder / "precision_recall.png") as (axes,):
        _plot(axes, RECALLS, scores.curves)
        axes.set(title=title, xlabel="recall", ylabel="precision")
    with chart(folder / "f1_confidence.png") as (axes,):
        _plot(axes, scores.confidences, scores.f1_curves)
        axes.set(title=title, xlabel="confidence", ylabel="F1")
    matrix, names = confusion_matrix(ground_truth, predictions), [*ground_truth.names, "(nothing)"]
    with chart(folder / "confusion.png") as (axes,):
        _plot_confusion(axes, matrix, names)
    numbers = {
        "precision_by_recall": _as_lists(scores.curves),
        "confidences": scores.confidences.tolist(),
        "f1_by_confidence": _as_lists(scores.f1_curves),
        "confusion": {"names": names, "true_by_detected": matrix.tolist()},
    }
    if scores.miss_rate_curves:
        with chart(folder / "miss_rate.png") as (axes,):
            _plot_miss_rates(axes, scores)
        numbers["false_positives_per_image"] = FALSE_POSITIVES_PER_IMAGE.tolist()
        numbers["miss_rate"] = _as_lists(scores.miss_rate_curves)
    write_json(folder / "figures.json", numbers)


def _as_lists(curves: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    return {name: curve.tolist() for name, curve in curves.items()}


def _lettered(name: str, colour: str = "black", vertical: bool = False) -> Any:
    """A class's name as a picture, since matplotlib's own font lacks many scripts."""
    from matplotlib.colors import to_rgb
    from matplotlib.offsetbox import OffsetImage

    shortened = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."
    ink = text_mask(shortened, _TEXT_PIXELS) / 255
    picture = np.dstack((np.broadcast_to(to_rgb(colour), (*ink.shape, 3)), ink))
    return OffsetImage(np.rot90(picture) if vertical else picture, zoom=_TEXT_POINTS / _TEXT_PIXELS)


def _plot(axes: Any, x: np.ndarray, curves: Mapping[str, np.ndarray]) -> None:
    """A line for each class, and its name in the same colour beside the chart."""
    from matplotlib.offsetbox import AnchoredOffsetbox, VPacker

    lines = {name: axes.plot(x, curve)[0] for name, curve in curves.items()}
    axes.set(xlim=(x[0], x[-1]), ylim=(0, 1.02))
    if 0 < len(lines) <= _MOST_CLASSES_NAMED:
        names = [_lettered(name, line.get_color()) for name, line in lines.items()]
        key = AnchoredOffsetbox(
            "upper left",
            child=VPacker(children=names, align="left", pad=0, sep=1),
            frameon=False,
            bbox_to_anchor=(1, 1),
            bbox_transform=axes.transAxes,
        )
        axes.add_artist(key).set_clip_on(False)


def _plot_confusion(axes: Any, matrix: np.ndarray, names: Sequence[str]) -> None:
    from matplotlib.offsetbox import AnnotationBbox

    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_title(f"True (rows) by detected class, confidence {CONFIDENCE}")
    if len(names) > _MOST_CLASSES_NAMED + 1:
        return
    axes.set(xticks=[], yticks=[])
    for position, name in enumerate(names):
        beside = AnnotationBbox(
            _lettered(name),
            (0, position),
            xycoords=("axes fraction", "data"),
            box_alignment=(1.1, 0.5),
            frameon=False,
        )
        below = AnnotationBbox(
            _lettered(name, vertical=True),
            (position, 0),
            xycoords=("data", "axes fraction"),
            box_alignment=(0.5, 1.1),
            frameon=False,
        )
        axes.add_artist(beside)
        axes.add_artist(below)
    for (row, column), count in np.ndenumerate(matrix):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(count or ""), ha="center", va="center", color=colour)


def _plot_miss_rates(axes: Any, scores: Scores) -> None:
    for time, curve in scores.miss_rate_curves.items():
        label = f"{time}: {scores['miss_rate'][time]:.2f}%"
        axes.plot(FALSE_POSITIVES_PER_IMAGE, 100 * curve, label=label)
    axes.set_ylim(1, 105)
    axes.set(xscale="log", yscale="log", xlabel="false positives per image", ylabel="miss rate, %")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(which="both", alpha=0.3)
    axes.legend(title="log-average miss rate")
