"""A ranked list of hits and false alarms, and the figures that the protocols take from it."""

from dataclasses import dataclass

import numpy as np

RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Curve:
    """Only the hits are listed, best first, each with the false alarms that outrank it."""

    scores: np.ndarray
    false_before: np.ndarray
    false_in_all: int
    objects: int

    @property
    def recall(self) -> np.ndarray:
        return np.arange(1, len(self.scores) + 1) / self.objects

    @property
    def precision(self) -> np.ndarray:
        hits = np.arange(1, len(self.scores) + 1)
        return hits / (hits + self.false_before)

    def precision_at(self, recalls: np.ndarray) -> np.ndarray:
        """The best precision at each recall or beyond it, and 0 where that is not reached."""
        return _envelope(np.append(self.precision, 0))[np.searchsorted(self.recall, recalls)]

    def interpolated_area(self) -> float:
        """Ultralytics' AP: the envelope joined by straight lines, integrated at 101 recalls."""
        if not len(self.scores):
            return 0.0
        hits = np.arange(1, len(self.scores) + 1)
        # At each recall, the precision on reaching it and just before leaving it.
        leaving = hits / (hits + np.append(self.false_before[1:], self.false_in_all))
        precision = np.concatenate(([0], np.stack((self.precision, leaving), 1).ravel(), [0, 0]))
        recall = np.concatenate(([0], self.recall.repeat(2), [self.recall[-1], 1]))
        heights = np.interp(RECALLS, recall, _envelope(precision))
        return float((heights[1:] + heights[:-1]).mean() / 2)

    def log_average_miss_rate(self, images: int) -> float:
        hits = np.searchsorted(self.false_before / images, np.logspace(-2, 0, 9), side="right")
        return float(np.prod(1 - hits / self.objects) ** (1 / 9))

    def best_balance(self) -> tuple[float, float, float | None]:
        """Precision, recall and confidence where the F1 score peaks."""
        if not len(self.scores):
            return 0.0, 0.0, None
        precision, recall = self.precision, self.recall
        peak = np.argmax(precision * recall / (precision + recall))
        return float(precision[peak]), float(recall[peak]), float(self.scores[peak])


def _envelope(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[::-1])[::-1]


def curves_of(
    scores: np.ndarray,
    blamed: np.ndarray,
    places: np.ndarray,
    taken: np.ndarray,
    counted: np.ndarray,
    objects: int,
) -> list[Curve]:
    """A curve for each threshold, from detections in ranked order.

    A detection that took no label is a false alarm if it is ``blamed``. Those at ``places`` took
    the labels ``taken`` ``[places, thresholds]``, and are hits where the label is ``counted``.
    """
    if_none_matched, own_blame, own_scores = (
        np.cumsum(blamed)[places],
        blamed[places],
        scores[places],
    )
    is_hit, total = np.append(counted, False), int(blamed.sum())
    curves = []
    for column in np.ascontiguousarray(taken.T):
        spared, hits = (column >= 0) & own_blame, np.flatnonzero(is_hit[column])
        false_before = if_none_matched[hits] - np.cumsum(spared)[hits]
        curves.append(Curve(own_scores[hits], false_before, total - int(spared.sum()), objects))
    return curves
