"""The batches of each epoch, prepared on threads while the device works."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ivyolo._support.prefetch import MOST_WORKERS, prefetch
from ivyolo._support.resources import cores_per_process
from ivyolo.training.augment import Augmenter
from ivyolo.training.config import TrainConfig
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.render import RawBatch
from ivyolo.training.samples import TrainSamples
from ivyolo.training.sampling import epoch_order, repeat_factors, steps_in_epoch


class Loader:
    """This process's part of each step: a batch for each of the ``accumulate`` passes.

    The batches depend only on the seed, the epoch, the step and the rank, so that a resumed run
    sees what an unbroken one would.
    """

    def __init__(self, samples: TrainSamples, config: TrainConfig, group: ProcessGroup) -> None:
        self.samples, self._config, self._group = samples, config, group
        self.steps_per_epoch = steps_in_epoch(len(samples), config.batch_size)
        self._repeat_factors = repeat_factors(samples.labels, config.recipe.rare_threshold)
        # One core is left to the thread that launches the step. A step on the CPU needs them all.
        spare_cores = 1 if group.device.type == "cpu" else cores_per_process() - 1
        self.workers = min(max(spare_cores, 1), MOST_WORKERS)

    def epoch(self, epoch: int) -> Iterator[list[RawBatch]]:
        """The steps of an epoch, counting from 0."""
        order, augment = self._own_order(epoch), self._augmenter(epoch)

        def load_step(step: int) -> list[RawBatch]:
            random = np.random.default_rng((self._config.seed, epoch, step, self._group.rank, 1))
            return [augment([self.samples[i] for i in indices], random) for indices in order[step]]

        return prefetch(load_step, range(len(order)), depth=self.workers, workers=self.workers)

    def example(self, size: int) -> tuple[RawBatch, list[str]]:
        """A batch of up to ``size`` as the first epoch makes them, and its samples' frame names."""
        indices = self._own_order(0).ravel()[: min(size, self._config.batch_size)]
        random = np.random.default_rng(self._config.seed)
        batch = self._augmenter(0)([self.samples[i] for i in indices], random)
        return batch, [self.samples.names[i] for i in indices]

    def _own_order(self, epoch: int) -> np.ndarray:
        """This process's sample indices, ``[steps, passes, images]``."""
        config, group = self._config, self._group
        order = epoch_order(self._repeat_factors, config.batch_size, config.seed, epoch)
        return order.reshape(len(order), group.size, config.accumulate, -1)[:, group.rank]

    def _augmenter(self, epoch: int) -> Augmenter:
        recipe, epochs = self._config.recipe, self._config.epochs
        if epoch >= epochs - min(recipe.plain_epochs, epochs // 4):
            recipe = replace(recipe, mosaic=0)
        return Augmenter.for_samples(self.samples, recipe, self._group.device)
