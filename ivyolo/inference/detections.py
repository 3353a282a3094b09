"""What a detector finds in one pair."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from ivyolo import boxes as geometry
from ivyolo.errors import require_packages
from ivyolo.imaging import drawing
from ivyolo.imaging.images import ImageLike, Size
from ivyolo.inference.source_images import SourceImages

if TYPE_CHECKING:
    import supervision


class Detection(NamedTuple):
    """One object, as plain Python values."""

    name: str
    label: int
    score: float
    box: tuple[float, ...]  # cx, cy, w, h, angle
    xyxy: tuple[float, ...]
    track_id: int | None


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one pair, best first, as CPU tensors.

    Boxes are in the visible image's pixels, or in the infrared one's where there is no visible
    camera. An upright box has angle 0. A rotated one has ``w >= h`` and ``-pi/2 <= angle < pi/2``.

    An integer index, or iteration, gives a :class:`Detection`. A slice, a mask or a list of
    indices gives ``Detections``.
    """

    boxes: Tensor  # [N, 5]: cx, cy, w, h, angle
    scores: Tensor  # [N]
    labels: Tensor  # [N] int64, positions in `names`
    names: Sequence[str]
    rotated: bool = False
    # Where the two images' pixels differ: the same objects' boxes in the infrared image.
    _infrared_boxes: Tensor | None = field(default=None, repr=False)
    track_ids: Tensor | None = None  # [N] int64 in a tracked stream; -1 until a track is confirmed
    truncated: bool = False  # whether max_detections, or the cap on candidates, left boxes out
    size: Size | None = None  # the width and height of the image that `boxes` are in
    _infrared_size: Size | None = field(default=None, repr=False)
    _images: SourceImages = field(default_factory=SourceImages, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        track_ids = [-1] * len(self) if self.track_ids is None else self.track_ids.tolist()
        for label, score, box, xyxy, track_id in zip(
            self.labels.tolist(),
            self.scores.tolist(),
            self.boxes.tolist(),
            self.xyxy.tolist(),
            track_ids,
            strict=True,
        ):
            yield Detection(
                name=self.names[label],
                label=label,
                score=score,
                box=tuple(box),
                xyxy=tuple(xyxy),
                track_id=None if track_id < 0 else track_id,
            )

    @overload
    def __getitem__(self, index: int) -> Detection: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | Tensor) -> "Detections": ...

    def __getitem__(self, index: Any) -> "Detection | Detections":
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return next(iter(self[[operator.index(index)]]))
        if isinstance(index, Tensor):
            index = index.cpu().numpy()
        # Through numpy, which takes backward slices and reversed arrays where torch does not.
        rows = torch.from_numpy(np.arange(len(self))[index].copy())
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            _infrared_boxes=None if self._infrared_boxes is None else self._infrared_boxes[rows],
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    @property
    def xyxy(self) -> Tensor:
        """``[N, 4]``: the upright box round each object."""
        return geometry.to_xyxy(self.boxes)

    @property
    def corners(self) -> Tensor:
        """``[N, 4, 2]``: each box's corners, clockwise on screen."""
        return geometry.to_corners(self.boxes)

    @property
    def in_infrared(self) -> "Detections":
        """The same objects in the infrared image's pixels."""
        if self._infrared_boxes is None:
            return self
        return replace(
            self,
            boxes=self._infrared_boxes,
            size=self._infrared_size,
            _infrared_boxes=None,
            _images=self._images.infrared_only(),
        )

    def overlay(self) -> drawing.Overlay:
        """The objects in the form that ``ivyolo.imaging.drawing`` takes."""
        return drawing.Overlay(
            boxes=self.boxes,
            labels=self.labels,
            names=self.names,
            scores=self.scores,
            infrared_boxes=self._infrared_boxes,
            track_ids=self.track_ids,
        )

    def plot(
        self, visible: ImageLike | None = None, infrared: ImageLike | None = None
    ) -> np.ndarray:
        """An RGB picture of the images side by side, with the boxes on them.

        By default it draws on the images that were detected in. ``Detections`` does not keep those
        alive, so that many results take little memory: pass them in if they may be gone.
        """
        return drawing.side_by_side(*self._images.read(visible, infrared), self.overlay())

    def to_supervision(self) -> "supervision.Detections":
        """The objects for the ``supervision`` library, with class names, tracks and corners."""
        require_packages("supervision")
        import supervision

        labels = self.labels.numpy().copy()
        data: dict[str, Any] = {"class_name": np.array(self.names)[labels]}
        if self.rotated:
            data["xyxyxyxy"] = self.corners.numpy()
        return supervision.Detections(
            xyxy=self.xyxy.numpy(),
            confidence=self.scores.numpy().copy(),
            class_id=labels,
            tracker_id=None if self.track_ids is None else self.track_ids.numpy().copy(),
            data=data,
        )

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
            columns["track_id"] = [detection.track_id for detection in self]
        if self._infrared_boxes is not None:
            columns["infrared_box"] = rounded(self._infrared_boxes, 4)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
