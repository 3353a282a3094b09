"""A run's folder. Every file in it is replaced whole, so a run may die at any moment."""

import contextlib
import csv
import fcntl
import io
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ivyolo._support.charts import chart
from ivyolo._support.files import read_json, require_unused, write_bytes, write_json
from ivyolo.data.dataset import PairedDataset
from ivyolo.errors import InputError
from ivyolo.model.checkpoint import Checkpoint, read_checkpoint
from ivyolo.training.config import TrainConfig
from ivyolo.training.history import Row
from ivyolo.training.settings import SETTINGS_FILE, settings_to_json

log = logging.getLogger(__name__)


class RunFolder:
    """Any process may read it. Only rank 0 writes, inside ``claim``."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "best.safetensors"
        self.last = path / "last.safetensors"
        self._settings = path / SETTINGS_FILE
        self._split = path / "split.json"
        self._metrics = path / "metrics.csv"
        self._environment = path / "environment.json"
        self.best_row: Row | None = None  # of the epoch that `best` holds

    def require_usable(self, resume: bool) -> None:
        """Refuse a folder in which training would overwrite anything."""
        if resume and self._settings.exists():
            if not self.last.exists() and (self.best.exists() or self._metrics.exists()):
                raise InputError(
                    f"{self.last}: is missing, and the run cannot resume without it. To train on"
                    f" from {self.best.name}, give that as --weights with a new --out"
                )
        elif not self.path.is_dir() or any(not p.match(".partial.*") for p in self.path.iterdir()):
            require_unused(self.path, "choose another folder, or continue its run with --resume")

    def require_same_data(self, config: TrainConfig, splits: Mapping[str, PairedDataset]) -> None:
        """Refuse to resume on other data than the run began with."""
        if not self._split.exists():
            return
        for name, record in read_json(self._split).items():
            if change := splits[name].change_since(record):
                raise InputError(
                    f"{config.data}: its {name} split has changed since this run began ({change})"
                )

    @contextlib.contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Create the folder, and keep other runs out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.path}: another run is writing here") from None
            except OSError:
                pass  # some network file systems have no locks
            self.require_usable(resume)  # another run may have come and gone since the first look
            if self.best.exists():
                self.best_row = read_checkpoint(self.best).fields["progress"]["history"][-1]
            elif self.last.exists():
                log.warning("%s is missing, so it will be chosen from this epoch on", self.best)
            yield
        finally:
            os.close(descriptor)

    def write_setup(
        self, config: TrainConfig, description: str, splits: Mapping[str, PairedDataset]
    ) -> None:
        """Record the settings, the data set's description as YAML, and each split's content."""
        write_json(self._settings, settings_to_json(config))
        write_json(self._split, {name: split.record() for name, split in splits.items()})
        write_bytes(self.path / "data.yaml", description.encode())

    def read_environment(self) -> dict[str, Any]:
        """What ``write_environment`` was last given, or nothing."""
        return read_json(self._environment) if self._environment.exists() else {}

    def write_environment(self, environment: Mapping[str, Any]) -> None:
        """Record what decides the results besides the settings and the data."""
        write_json(self._environment, environment)

    def save_epoch(self, checkpoint: Checkpoint) -> None:
        """Write ``last`` first: if the run dies here, resuming makes up for the other files."""
        checkpoint.save(self.last)
        self.update_from(checkpoint)

    def update_from(self, last: Checkpoint) -> None:
        """Bring ``best`` and the metrics up to date with the latest epoch."""
        history = last.progress["history"]
        if self._beats_best(history[-1]):
            replace(last, training_state={}).save(self.best)
            self.best_row = history[-1]
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        write_bytes(self._metrics, text.getvalue().encode())

    def _beats_best(self, row: Row) -> bool:
        """Of equal scores, or with none at all, the later epoch wins."""
        if self.best_row is None:
            return True
        if row["epoch"] == self.best_row["epoch"] or row["images"] is None:  # None: not validated
            return False
        return (row["mAP50-95"] or 0) >= (self.best_row["mAP50-95"] or 0)

    def write_curves(self, history: Sequence[Row]) -> None:
        """Plot the losses and the scores by epoch."""
        losses = [name for name in history[-1] if name.endswith("_loss")]
        panels = {"loss": losses, "validation": ["mAP50", "mAP50-95"]}
        with chart(self.path / "curves.png", len(panels)) as all_axes:
            for axes, (title, names) in zip(all_axes, panels.items(), strict=True):
                for name in names:
                    rows = [row for row in history if row[name] is not None]
                    axes.plot([r["epoch"] for r in rows], [r[name] for r in rows], ".-", label=name)
                axes.set(title=title, xlabel="epoch", ylim=0)
                axes.legend()
