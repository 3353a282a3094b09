"""What rank 0 writes and logs in the course of a run."""

import contextlib
import copy
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ivyolo import __version__
from ivyolo.errors import InputError
from ivyolo.inference.calibration import CALIBRATION_PAIRS, activation_ranges
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.training import previews
from ivyolo.training.config import TrainConfig
from ivyolo.training.history import Row, describe_epoch, epochs_done
from ivyolo.training.preparation import RunData, report_data
from ivyolo.training.run_folder import RunFolder
from ivyolo.training.step import TrainStep

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CURVES = 60


class Recorder:
    """``choices`` is the live record of the GPU paths that the run has chosen."""

    def __init__(
        self,
        folder: RunFolder,
        config: TrainConfig,
        data: RunData,
        step: TrainStep,
        choices: Mapping[str, str],
    ) -> None:
        self._folder, self._config, self._data, self._step = folder, config, data, step
        self._device = step.group.device
        self._environment = {
            "processes": step.group.size,
            "device": self._device.type,
            "precision": str(step.dtype).removeprefix("torch."),
            "ivyolo": __version__,
            "torch": str(torch.__version__),
            "choices": choices,
        }
        self._tensorboard: Any = None
        self._curves_due = time.monotonic() + _SECONDS_BETWEEN_CURVES

    @contextlib.contextmanager
    def started(self, start: Checkpoint) -> Iterator[None]:
        """Hold the folder for the run that goes on from ``start``."""
        folder, config, data = self._folder, self._config, self._data
        with folder.claim(config.resume), contextlib.ExitStack() as stack:
            report_data(data)
            log.info("On %s, in %s", self._device, self._environment["precision"])
            folder.write_setup(config, data.description, data.splits)
            if start.progress["history"]:
                self._warn_of_changes(folder.read_environment())
                folder.update_from(start)
            if config.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                writer = SummaryWriter(str(folder.path / "tensorboard"))
                self._tensorboard = stack.enter_context(writer)
            yield

    def _warn_of_changes(self, earlier: Mapping[str, Any]) -> None:
        for name, value in earlier.items():
            if name != "choices" and value != self._environment.get(name):
                log.warning(
                    "The run had %s %s and now has %s, so it will not end exactly as an unbroken"
                    " one would",
                    name,
                    value,
                    self._environment.get(name),
                )

    def save_epoch(self, checkpoint: Checkpoint) -> None:
        """Save and log the latest epoch of ``checkpoint``."""
        history = checkpoint.progress["history"]
        self._folder.write_environment(self._environment)
        self._folder.save_epoch(checkpoint)
        row = history[-1]
        log.info("%s", describe_epoch(row, self._config.epochs))
        if self._tensorboard:
            for name, value in row.items():
                if name != "epoch" and value is not None:
                    self._tensorboard.add_scalar(name, value, row["epoch"])
        if time.monotonic() > self._curves_due:
            self._folder.write_curves(history)
            self._curves_due = time.monotonic() + _SECONDS_BETWEEN_CURVES

    def finish(self, history: Sequence[Row]) -> None:
        """Calibrate both checkpoints for int8, and draw the curves and the best detections."""
        folder, ranges_by_epoch = self._folder, {}
        folder.write_curves(history)
        for path in (folder.last, folder.best):
            # A copy, since the last epoch's callback may have kept the EMA's own network.
            checkpoint = Checkpoint.load(path, copy.deepcopy(self._step.ema.network()))
            if not checkpoint.activation_ranges:
                epoch = epochs_done(checkpoint.progress["history"])
                if epoch not in ranges_by_epoch:
                    ranges_by_epoch[epoch] = self._calibrate(checkpoint)
                replace(checkpoint, activation_ranges=ranges_by_epoch[epoch]).save(path)
        previews.save_detections(
            folder.path / "detections.jpg",
            checkpoint,
            self._data.validation,
            self._device,
            self._config.tile,
        )

    def _calibrate(self, checkpoint: Checkpoint) -> dict[str, tuple[float, float]]:
        """This takes seconds and holds only for these very weights, so it waits for the end."""
        images = self._data.samples.packed_examples(CALIBRATION_PAIRS)
        try:
            return activation_ranges(checkpoint.model, images, checkpoint.image_size)
        except InputError as error:
            log.info("No ranges for int8 are stored: %s", error)
            return {}
