"""Which samples an epoch shows, and in what order."""

from collections.abc import Sequence

import numpy as np


def steps_in_epoch(sample_count: int, batch_size: int) -> int:
    """The last step is filled up with samples that the epoch has shown already."""
    return -(-sample_count // batch_size)


def repeat_factors(labels: Sequence[np.ndarray], threshold: float) -> np.ndarray:
    """How much more often than usual each sample is drawn, given the ``labels`` of each.

    A class that is in the share f of the samples has the factor sqrt(threshold / f), or 1 if that
    is more, and a sample takes that of its rarest class (Gupta et al. 2019, "LVIS").
    """
    classes = [np.unique(own[own >= 0]) for own in labels]
    shares = np.bincount(np.concatenate(classes)) / len(labels)
    by_class = np.sqrt(threshold / shares.clip(min=1 / len(labels)))
    return np.array([by_class[own].max(initial=1.0) for own in classes])


def epoch_order(factors: np.ndarray, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """``[steps, batch_size]`` indices, each coming up in proportion to its repeat factor.

    An epoch is as long as it would be without them. With equal factors it shows every sample.
    """
    random, count = np.random.default_rng((seed, epoch)), len(factors)
    # Systematic sampling: a sample's count is its expected one, rounded up or down.
    shuffled = random.permutation(count)
    ends = factors[shuffled].cumsum() / factors.mean()
    picks = np.searchsorted(ends[:-1], np.arange(count) + random.random(), side="right")
    order = random.permutation(shuffled[picks])
    return np.resize(order, (steps_in_epoch(count, batch_size), batch_size))
