"""A run's folder. Every file in it is replaced whole, so a run may die at any moment."""

import contextlib
import csv
import dataclasses
import fcntl
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ivyolo._support.charts import chart
from ivyolo._support.files import read_json, require_unused, write_bytes, write_json
from ivyolo.data.dataset import PairedDataset
from ivyolo.errors import InputError
from ivyolo.imaging.registration import as_homography
from ivyolo.training.config import Recipe, TrainConfig
from ivyolo.training.loss import PARTS

Row = dict[str, float | None]

# These may differ when a run is resumed. The data may have moved: its hash is what must agree.
_FREE = ("data", "out", "resume", "device", "cache_gigabytes", "tensorboard")


def _plain(config: TrainConfig) -> dict[str, Any]:
    values = dataclasses.asdict(config)
    matrix = as_homography(config.homography)
    values["homography"] = None if matrix is None else matrix.tolist()
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values.items()}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings, self.split = path / "settings.json", path / "split.json"
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"

    def resolve(self, config: TrainConfig) -> TrainConfig:
        """The settings to run with: ``config``, or on resuming those that the run began with."""
        if not (config.resume and self.settings.exists()):
            leftovers = self.path.is_dir() and all(
                p.match(".partial.*") for p in self.path.iterdir()
            )
            if not leftovers:
                require_unused(
                    self.path, "choose another folder, or continue its run with --resume"
                )
            return config
        stored, given = read_json(self.settings), _plain(config)
        defaults = _plain(TrainConfig(config.data, config.out))
        try:
            for name in given.keys() - _FREE:
                if given[name] not in (defaults[name], stored[name]):
                    raise InputError(
                        f"{self.settings}: the run began with {name} {stored[name]}, so it cannot"
                        f" resume with {given[name]}"
                    )
            kept = {name: getattr(config, name) for name in _FREE}
            return TrainConfig(**stored | kept | {"recipe": Recipe(**stored["recipe"])})
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.settings}: not the settings of a run ({error})") from None

    @contextlib.contextmanager
    def claim(self, config: TrainConfig, splits: Mapping[str, PairedDataset]) -> Iterator[None]:
        """Keep other runs out, and record the settings and the split or check them."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.path}: another run is writing here") from None
            except OSError:
                pass  # some network file systems have no locks
            self.resolve(config)  # another run may have come and gone while the data was read
            self._record(config, splits)
            yield
        finally:
            os.close(descriptor)

    def _record(self, config: TrainConfig, splits: Mapping[str, PairedDataset]) -> None:
        record = {
            name: {
                "hash": own.fingerprint,
                "origin": own.origin,
                "frames": [f.name for f in own.frames],
            }
            for name, own in splits.items()
        }
        if not self.settings.exists():
            write_json(self.settings, _plain(config))
        if not self.split.exists():
            write_json(self.split, record)
        for name, stored in read_json(self.split).items():
            if stored["hash"] != record[name]["hash"]:
                raise InputError(
                    f"{config.data}: its {name} split has changed since this run began"
                )

    def write_metrics(self, history: Sequence[Row]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        write_bytes(self.path / "metrics.csv", text.getvalue().encode())

    def write_curves(self, history: Sequence[Row]) -> None:
        panels = {"loss": [f"{part}_loss" for part in PARTS], "validation": ["mAP50", "mAP50-95"]}
        with chart(self.path / "curves.png", len(panels)) as all_axes:
            for axes, (title, names) in zip(all_axes, panels.items(), strict=True):
                for name in names:
                    rows = [row for row in history if row[name] is not None]
                    axes.plot([r["epoch"] for r in rows], [r[name] for r in rows], ".-", label=name)
                axes.set(title=title, xlabel="epoch", ylim=0)
                axes.legend()
