"""What every protocol starts from: ranked predictions, and the ground truth that they touch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ivyolo.data.tables import GroundTruth, PredictionTable, order_by_id
from ivyolo.evaluation.curves import Curve, curves_of
from ivyolo.evaluation.matching import match, ranks_within
from ivyolo.evaluation.overlaps import Pairs, touching

CurvesByClass = dict[int, list[Curve]]  # a curve for each IoU threshold
_PAIRS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Matcher:
    """Predictions ordered by image, class and falling score, and their IoUs with ground truth."""

    ground_truth: GroundTruth
    predictions: PredictionTable
    groups: np.ndarray  # for each prediction, one number for its image and class
    pairs: Pairs
    ranked: list[np.ndarray]  # the rows of each class's predictions, by falling score

    @classmethod
    def of(
        cls, ground_truth: GroundTruth, predictions: PredictionTable, limit: int | None = None
    ) -> "Matcher":
        """Only the best ``limit`` predictions of a class in an image are kept."""
        classes = len(ground_truth.names)
        groups = predictions.images * classes + predictions.labels
        kept = _by_group_and_score(groups, predictions.scores)
        if limit is not None:
            kept = kept[ranks_within(groups[kept]) < limit]
        predictions, groups = predictions[kept], groups[kept]

        # As in pycocotools, equal scores rank by their images' ids.
        image_ranks = np.argsort(order_by_id(ground_truth.frames))
        order = np.argsort(image_ranks[predictions.images], kind="stable")
        order = order[_by_group_and_score(predictions.labels[order], predictions.scores[order])]
        class_ends = np.cumsum(np.bincount(predictions.labels, minlength=classes))
        ranked = np.split(order, class_ends[:-1])
        return cls(ground_truth, predictions, groups, touching(predictions, ground_truth), ranked)

    @property
    def confidences(self) -> np.ndarray:
        """101 steps from 0 to 1, or further where the scores are no probabilities."""
        scores = self.predictions.scores
        return np.linspace(scores.min(initial=0), scores.max(initial=1), 101)

    def measured(self, measure: Callable[[Pairs], np.ndarray], rows: np.ndarray) -> Pairs:
        """The pairs, with ``measure`` in place of the IoU where the mask ``rows`` is set."""
        overlaps = self.pairs.overlaps.copy()
        for part in np.array_split(np.flatnonzero(rows), rows.sum() // _PAIRS_AT_ONCE + 1):
            overlaps[part] = measure(self.pairs.where(part))
        return self.pairs._replace(overlaps=overlaps)

    def curves_by_setting(
        self,
        pairs: Pairs,
        thresholds: np.ndarray,
        counted: np.ndarray,
        reusable: np.ndarray,
        false_if_unmatched: np.ndarray,
    ) -> list[CurvesByClass]:
        """Match, and give the curves of each setting: a size range or a time of day.

        ``counted`` is ``[ground truths, settings]``, and ``false_if_unmatched`` is
        ``[predictions, settings]``. A class with no counted object has no curves.
        """
        matches = match(pairs, self.groups, thresholds, counted, reusable)
        row_in_matches = np.full(len(self.predictions), -1)
        row_in_matches[matches.predictions] = np.arange(len(matches.predictions))
        labels = self.ground_truth.labels
        objects = [np.bincount(labels[column], minlength=len(self.ranked)) for column in counted.T]

        confidences = self.confidences
        by_setting: list[CurvesByClass] = [{} for _ in objects]
        for label, order in enumerate(self.ranked):
            scores = self.predictions.scores[order]
            would_be_false = false_if_unmatched[order]
            candidates = np.flatnonzero(row_in_matches[order] >= 0)
            matched = matches.ground_truths[row_in_matches[order[candidates]]]
            for setting, curves in enumerate(by_setting):
                if objects[setting][label]:
                    curves[label] = curves_of(
                        scores=scores,
                        false_if_unmatched=would_be_false[:, setting],
                        candidates=candidates,
                        matched=matched[:, setting],
                        counted=counted[:, setting],
                        objects=int(objects[setting][label]),
                        confidences=confidences,
                    )
        return by_setting

    def curves(
        self, pairs: Pairs, thresholds: np.ndarray, counted: np.ndarray, reusable: np.ndarray
    ) -> CurvesByClass:
        """For one setting, in which every unmatched prediction is a false positive."""
        everything = np.ones((len(self.predictions), 1), bool)
        return self.curves_by_setting(pairs, thresholds, counted[:, None], reusable, everything)[0]


def _by_group_and_score(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The stable order by rising group and then falling score.

    Scores are sorted as integers of the same order, which torch does by radix at several times
    numpy's speed.
    """
    bits = torch.from_numpy(-scores + 0.0).view(torch.int64)  # adding 0.0 makes -0.0 into 0.0
    order = torch.where(bits < 0, bits ^ torch.iinfo(torch.int64).max, bits).argsort(stable=True)
    return order[torch.from_numpy(groups)[order].argsort(stable=True)].numpy()
