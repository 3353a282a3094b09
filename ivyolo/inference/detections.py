"""What a detector finds in one pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ivyolo import boxes as geometry
from ivyolo.imaging.drawing import Overlay


@dataclass(frozen=True, eq=False)
class Detections:
    """Objects, best first, as CPU tensors.

    Boxes are in the visible image's pixels, or in the infrared one's where that is the only image.
    """

    boxes: Tensor  # [N, 5]: cx, cy, w, h, angle
    scores: Tensor  # [N]
    labels: Tensor  # [N] int64, positions in `names`
    names: Sequence[str]
    rotated: bool = False
    # Where the two images' pixels differ: the same objects' boxes in the infrared image.
    _infrared_boxes: Tensor | None = None
    track_ids: Tensor | None = None  # [N] int64 in a tracked stream; -1 until a track is confirmed
    truncated: bool = False  # whether max_detections, or the cap on candidates, left boxes out

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def xyxy(self) -> Tensor:
        """``[N, 4]``: the upright box round each object."""
        return geometry.to_xyxy(self.boxes)

    @property
    def corners(self) -> Tensor:
        """``[N, 4, 2]``"""
        return geometry.to_corners(self.boxes)

    @property
    def in_infrared(self) -> "Detections":
        """The same objects in the infrared image's pixels."""
        if self._infrared_boxes is None:
            return self
        return replace(self, boxes=self._infrared_boxes, _infrared_boxes=None)

    def overlay(self) -> Overlay:
        """The objects in the form that ``ivyolo.imaging.drawing`` takes."""
        return Overlay(self.boxes, self.labels, self.names, self.scores, self._infrared_boxes)

    def as_records(self) -> list[dict[str, Any]]:
        """Plain values, ready for JSON."""

        def rounded(values: Tensor, decimals: int) -> list[Any]:
            return values.to(torch.float64).round(decimals=decimals).tolist()

        columns = {
            "name": [self.names[label] for label in self.labels.tolist()],
            "label": self.labels.tolist(),
            "score": rounded(self.scores, 6),
            "box": rounded(self.boxes, 4),
            "xyxy": rounded(self.xyxy, 3),
        }
        if self.track_ids is not None:
            columns["track_id"] = [None if id_ < 0 else id_ for id_ in self.track_ids.tolist()]
        if self._infrared_boxes is not None:
            columns["infrared_box"] = rounded(self._infrared_boxes, 4)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
