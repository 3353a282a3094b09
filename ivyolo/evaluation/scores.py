"""The result of scoring."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ivyolo._support.text import table


@dataclass(frozen=True)
class Scores:
    """Figures are in per cent, and None where there was nothing to measure them on.

    ``scores["mAP50"]`` looks in ``summary``. A class's precision and recall are those at IoU 0.5
    and the confidence with the best F1 score. Classes with no object are left out.
    """

    protocol: str
    images: int
    summary: dict[str, Any]
    classes: dict[str, dict[str, float | None]]
    notes: list[str] = field(default_factory=list)
    # For each class, the precision at IoU 0.5 and 101 recalls from 0 to 1.
    curves: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    # For each class, the F1 score at IoU 0.5 and each of the confidences.
    confidences: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    f1_curves: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    # Under the kaist protocol, for all, day and night: the miss rate at FALSE_POSITIVES_PER_IMAGE.
    miss_rate_curves: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

    def __getitem__(self, name: str) -> Any:
        return self.summary[name]

    def __str__(self) -> str:
        figures = self.summary | {
            f"miss rate, {time}": rate for time, rate in self.summary.get("miss_rate", {}).items()
        }
        totals = [[name, value] for name, value in figures.items() if isinstance(value, float)]
        lines = [f"{self.protocol} protocol, {self.images} images, in per cent", table(totals)]
        if self.classes:
            titles = ["class", *next(iter(self.classes.values()))]
            rows = ([name, *row.values()] for name, row in self.classes.items())
            lines += ["", table([titles, *rows])]
        return "\n".join(lines + self.notes)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        head = {"protocol": self.protocol, "images": self.images}
        return head | self.summary | {"classes": self.classes, "notes": self.notes}
