"""Ranked true and false positives, and the figures that the protocols take from them."""

from dataclasses import dataclass

import numpy as np

RECALLS = np.linspace(0, 1, 101)
FALSE_POSITIVES_PER_IMAGE = np.logspace(-3, 1, 81)


@dataclass(frozen=True)
class Curve:
    """One class's results at one IoU threshold. Only the true positives are listed, best first."""

    scores: np.ndarray
    false_positives_before: np.ndarray  # how many outrank each true positive
    false_positives: int
    objects: int
    f1: np.ndarray  # at each of the confidences that the curve was made for

    @property
    def true_positives(self) -> np.ndarray:
        """How many there are down to each of them."""
        return np.arange(1, len(self.scores) + 1)

    @property
    def recall(self) -> np.ndarray:
        """At each true positive."""
        return self.true_positives / self.objects

    @property
    def precision(self) -> np.ndarray:
        """At each true positive."""
        return self.true_positives / (self.true_positives + self.false_positives_before)

    def precision_at(self, recalls: np.ndarray) -> np.ndarray:
        """The best precision at each recall or beyond it, and 0 where that is not reached."""
        return _envelope(np.append(self.precision, 0))[np.searchsorted(self.recall, recalls)]

    def interpolated_area(self) -> float:
        """Ultralytics 8.4's AP: the envelope joined by straight lines, sampled at 101 recalls."""
        if not len(self.scores):
            return 0.0
        # Each recall has two precisions: on reaching it, and just before the next true positive.
        false_before_next = np.append(self.false_positives_before[1:], self.false_positives)
        on_leaving = self.true_positives / (self.true_positives + false_before_next)
        precision = np.concatenate(([0], np.stack((self.precision, on_leaving), 1).ravel(), [0, 0]))
        recall = np.concatenate(([0], self.recall.repeat(2), [self.recall[-1], 1]))
        heights = np.interp(RECALLS, recall, _envelope(precision))
        return float((heights[1:] + heights[:-1]).mean() / 2)

    def miss_rate_at(self, false_positives_per_image: np.ndarray, images: int) -> np.ndarray:
        """The share of the objects that is missed when so many false positives are allowed."""
        rates = self.false_positives_before / images
        return 1 - np.searchsorted(rates, false_positives_per_image, side="right") / self.objects

    def log_average_miss_rate(self, images: int) -> float:
        """The geometric mean at nine rates from 0.01 to 1 false positive an image.

        From Dollar et al. 2012, "Pedestrian Detection: An Evaluation of the State of the Art".
        """
        return float(np.prod(self.miss_rate_at(np.logspace(-2, 0, 9), images)) ** (1 / 9))

    def best_f1(self) -> tuple[float, float, float | None]:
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
    false_if_unmatched: np.ndarray,
    candidates: np.ndarray,
    matched: np.ndarray,
    counted: np.ndarray,
    objects: int,
    confidences: np.ndarray,
) -> list[Curve]:
    """A curve for each IoU threshold, from one class's predictions by falling score.

    ``candidates`` are the positions of the predictions that come near any ground truth, and
    ``matched`` ``[candidates, thresholds]`` is the ground truth that each took, or -1. A match is a
    true positive where that ground truth is ``counted``, and is ignored otherwise.
    """
    # Few predictions are candidates, so all are first taken as unmatched, and then corrected.
    false_so_far = np.concatenate(([0], np.cumsum(false_if_unmatched)))
    candidate_would_be_false = false_if_unmatched[candidates]
    is_counted = np.append(counted, False)  # index -1 is no match
    # How many predictions, and how many candidates, reach each confidence.
    reaching = np.searchsorted(-scores, -confidences, side="right")
    candidates_reaching = np.searchsorted(candidates, reaching)
    curves = []
    for column in np.ascontiguousarray(matched.T):
        corrections = np.concatenate(([0], np.cumsum((column >= 0) & candidate_would_be_false)))
        true_positives = np.flatnonzero(is_counted[column])
        positions = candidates[true_positives]
        true_reaching = np.searchsorted(positions, reaching)
        false_reaching = false_so_far[reaching] - corrections[candidates_reaching]
        curves.append(
            Curve(
                scores=scores[positions],
                false_positives_before=false_so_far[positions] - corrections[true_positives],
                false_positives=int(false_so_far[-1] - corrections[-1]),
                objects=objects,
                f1=2 * true_reaching / (true_reaching + false_reaching + objects),
            )
        )
    return curves
