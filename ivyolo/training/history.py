"""A run's losses and scores, epoch by epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# An epoch's figures by name, as in metrics.csv. What was not measured is None.
Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """What :func:`ivyolo.train` returns."""

    best: Path  # the weights of the epoch with the highest mAP50-95
    last: Path
    history: Sequence[Row]  # from epoch 1, or from epoch 0 if the run began with trained weights
    best_epoch: int | None = None

    def summary(self) -> str:
        """The scores of the two checkpoints, a line each."""
        by_epoch = {row["epoch"]: row for row in self.history}
        best = by_epoch.get(self.best_epoch, self.history[-1])
        return f"{self.best}: {_scores(best)}\n{self.last}: {_scores(self.history[-1])}"


def _scores(row: Row) -> str:
    if row["mAP50"] is None:
        cause = ", as the validation split has no objects" if row["images"] else ""
        return f"epoch {row['epoch']}, not scored{cause}"
    return (
        f"epoch {row['epoch']}, mAP50 {row['mAP50']:.1f}, mAP50-95 {row['mAP50-95']:.1f}"
        " (coco protocol)"
    )


def epochs_done(history: Sequence[Row]) -> int:
    """Epoch 0, which only scores the starting weights, does not count."""
    return history[-1]["epoch"] if history else 0


def epochs_without_gain(history: Sequence[Row]) -> int:
    """From the first epoch with the highest mAP50-95 to the latest one that was scored."""
    scored = [row for row in history if row["mAP50-95"] is not None]
    if not scored:
        return 0
    return scored[-1]["epoch"] - max(scored, key=lambda row: row["mAP50-95"])["epoch"]


def describe_epoch(row: Row, epochs: int) -> str:
    """A line for the log."""
    hidden = "epoch", "learning_rate", "images"
    figures = [f"{k} {v:.3g}" for k, v in row.items() if v is not None and k not in hidden]
    return "  ".join([f"Epoch {row['epoch']}/{epochs}", *figures])
