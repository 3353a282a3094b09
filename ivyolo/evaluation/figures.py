"""Precision-recall curves and the confusion matrix, as pictures and as numbers."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ivyolo._support.charts import chart
from ivyolo._support.files import write_json
from ivyolo.data.formats.annotation import Kind
from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.evaluation.curves import RECALLS
from ivyolo.evaluation.matcher import Matcher
from ivyolo.evaluation.matching import match
from ivyolo.evaluation.overlaps import with_coverage
from ivyolo.evaluation.scores import Scores

CONFIDENCE = 0.25
_MOST_CLASSES_NAMED = 30


def confusion_matrix(truth: GroundTruth, found: PredictionTable) -> np.ndarray:
    """Counts by ``[true class, detected class]`` at IoU 0.5, with nothing as the last class."""
    found = found[found.scores > CONFIDENCE]
    found = found[np.lexsort((-found.scores, found.images))]
    classless = replace(truth, names=[""], labels=truth.labels * 0)
    matcher = Matcher.of(classless, replace(found, labels=found.labels * 0), None)
    counted, regions = truth.kinds == Kind.OBJECT, truth.kinds == Kind.REGION
    pairs = with_coverage(matcher.pairs, found, truth, regions)
    matches = match(pairs, matcher.groups, np.array([0.5]), counted[:, None], regions)
    taken = np.full(len(found), -1)
    taken[matches.predictions] = matches.ground_truths[:, 0, 0]

    nothing = len(truth.names)
    matrix = np.zeros((nothing + 1, nothing + 1), np.int64)
    scored = np.append(counted, True)[taken]
    np.add.at(matrix, (np.append(truth.labels, nothing)[taken[scored]], found.labels[scored]), 1)
    missed = np.setdiff1d(np.flatnonzero(counted), taken)
    np.add.at(matrix[:, nothing], truth.labels[missed], 1)
    return matrix


def save_figures(folder: Path, scores: Scores, truth: GroundTruth, found: PredictionTable) -> None:
    with chart(folder / "precision_recall.png") as (axes,):
        lines = [axes.plot(RECALLS, curve)[0] for curve in scores.curves.values()]
        if 0 < len(lines) <= _MOST_CLASSES_NAMED:
            axes.legend(lines, [f" {name}" for name in scores.curves])
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.set_title(f"IoU 0.5, {scores.protocol} protocol")

    matrix, names = confusion_matrix(truth, found), [*truth.names, "(nothing)"]
    with chart(folder / "confusion.png") as (axes,):
        shares = matrix / matrix.sum(1, keepdims=True).clip(1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="detected", ylabel="true", title=f"IoU 0.5, confidence {CONFIDENCE}")
        if len(names) <= _MOST_CLASSES_NAMED:
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
            for (row, column), count in np.ndenumerate(matrix):
                colour = "white" if shares[row, column] > 0.5 else "black"
                axes.text(column, row, str(count or ""), ha="center", va="center", color=colour)

    curves = {name: curve.tolist() for name, curve in scores.curves.items()}
    confusion = {"names": names, "true_by_detected": matrix.tolist()}
    write_json(folder / "figures.json", {"precision_by_recall": curves, "confusion": confusion})
