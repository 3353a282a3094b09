"""The result of scoring."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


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

    def __getitem__(self, name: str) -> Any:
        return self.summary[name]

    def as_dict(self) -> dict[str, Any]:
        head = {"protocol": self.protocol, "images": self.images}
        return head | self.summary | {"classes": self.classes, "notes": self.notes}
