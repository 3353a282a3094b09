"""Greedy matching of predictions to ground truth, for all images and thresholds at once."""

from typing import NamedTuple

import numpy as np

from ivyolo.evaluation.overlaps import Pairs


class Matches(NamedTuple):
    """Only predictions that come near some ground truth are listed. The rest match nothing."""

    predictions: np.ndarray  # [P], rising
    ground_truths: np.ndarray  # [P, settings, thresholds]: the row that each took, or -1


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """Each row's position among the run of equal values that it is in."""
    rows = np.arange(len(groups))
    return rows - np.maximum.accumulate(np.where(np.diff(groups, prepend=-1) != 0, rows, 0))


def match(
    pairs: Pairs,
    groups: np.ndarray,
    thresholds: np.ndarray,
    counted: np.ndarray,
    reusable: np.ndarray,
) -> Matches:
    """Let each prediction, best first, take the free ground truth that it overlaps most.

    A group is one class in one image. Predictions are ordered by ``groups`` and then by falling
    score. ``counted`` is ``[ground truths, settings]``, where a setting is a size range or a time
    of day: a box that counts is preferred to any that does not. A ``reusable`` box, such as a
    crowd, stays free. Groups do not compete, so round r serves the r-th prediction of every group.
    """
    pairs = pairs.where(pairs.overlaps >= thresholds.min())
    predictions, rows = np.unique(pairs.predictions, return_inverse=True)
    rounds = ranks_within(groups[predictions])[rows]
    order = np.lexsort((pairs.ground_truths, pairs.overlaps, rows, rounds))
    pairs, rows = pairs.where(order), rows[order]

    settings = counted.shape[1]
    free = np.ones((len(counted), settings, len(thresholds)), bool)
    matched = np.full((len(predictions), settings, len(thresholds)), -1, np.int32)
    ends = np.cumsum(np.bincount(rounds)).tolist()
    for begin, end in zip([0, *ends], ends, strict=False):
        size = end - begin
        targets = pairs.ground_truths[begin:end]
        round_rows = rows[begin:end]
        available = free[targets] & (pairs.overlaps[begin:end, None, None] >= thresholds)
        # A prediction's pairs rise in overlap, so a pair's position from 1 is its priority.
        # Adding `size` puts boxes that count above all others, and 0 stands for no match.
        priority = (np.arange(1, size + 1)[:, None] + size * counted[targets]).astype(np.int32)
        claims = available * priority[:, :, None]
        firsts = np.flatnonzero(np.diff(round_rows, prepend=-1))
        best = np.maximum.reduceat(claims, firsts)
        won = available & (claims == np.repeat(best, np.diff(firsts, append=size), axis=0))
        free[targets] &= ~won | reusable[targets, None, None]
        target_by_priority = np.concatenate(([-1], targets, targets)).astype(np.int32)
        matched[round_rows[firsts]] = target_by_priority[best]
    return Matches(predictions, matched)
