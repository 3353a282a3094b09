"""Greedy matching of detections to labels, for all images and thresholds at once."""

from typing import NamedTuple

import numpy as np

from ivyolo.evaluation.overlaps import Pairs


class Matches(NamedTuple):
    """Only detections that come near a label are listed. The rest match nothing."""

    detections: np.ndarray  # [D], rising
    truths: np.ndarray  # [D, settings, thresholds]: the label that each took, or -1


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
    """Let each detection, best first, take the free label that it overlaps most.

    Detections are numbered by ``groups`` (an image's class) and then by falling score. ``counted``
    is ``[labels, settings]``: a label that counts goes before any that does not. A ``reusable``
    label stays free. Groups do not compete, so round r serves the r-th detection of every group.
    """
    pairs = pairs.where(pairs.overlaps >= thresholds.min())
    detections, rows = np.unique(pairs.detections, return_inverse=True)
    rounds = ranks_within(groups[detections])[rows]
    order = np.lexsort((pairs.truths, pairs.overlaps, rows, rounds))
    pairs, rows = pairs.where(order), rows[order]

    shape = counted.shape[1], len(thresholds)
    free = np.ones((len(counted), *shape), bool)
    taken = np.full((len(detections), *shape), -1, np.int32)
    ends = np.cumsum(np.bincount(rounds)).tolist()
    for begin, end in zip([0, *ends], ends, strict=False):
        truths, own_rows = pairs.truths[begin:end], rows[begin:end]
        open_ = free[truths] & (pairs.overlaps[begin:end, None, None] >= thresholds)
        # Within a detection the pairs rise in overlap, so the last open one wins.
        size = end - begin
        priority = (np.arange(1, size + 1)[:, None] + size * counted[truths]).astype(np.int32)
        claims = open_ * priority[:, :, None]
        firsts = np.flatnonzero(np.diff(own_rows, prepend=-1))
        best = np.maximum.reduceat(claims, firsts)
        won = open_ & (claims == np.repeat(best, np.diff(firsts, append=size), axis=0))
        free[truths] &= ~won | reusable[truths, None, None]
        choices = np.concatenate(([-1], truths, truths)).astype(np.int32)
        taken[own_rows[firsts]] = choices[best]
    return Matches(detections, taken)
