"""The labels and the detections of a whole split, each as flat arrays in float64."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ivyolo import boxes as geometry
from ivyolo.data.dataset import Frame, PairedDataset, class_key
from ivyolo.errors import InputError

log = logging.getLogger(__name__)
_BOXES_AT_ONCE = 1 << 16


def enclosing_boxes(corners: np.ndarray, rotated: bool) -> np.ndarray:
    """The smallest box round each quadrilateral ``[N, 4, 2]``, a part at a time to save memory."""
    parts = torch.from_numpy(corners).split(_BOXES_AT_ONCE)
    return torch.cat([geometry.enclose(part, rotated) for part in parts]).numpy()


@dataclass(frozen=True)
class GroundTruth:
    """Rows are in the order of their images."""

    names: Sequence[str]
    frames: Sequence[Frame]
    rotated: bool
    category_ids: Mapping[str, int] | None
    images: np.ndarray
    labels: np.ndarray
    corners: np.ndarray  # as labelled
    boxes: np.ndarray  # the smallest box round those corners
    kinds: np.ndarray
    occlusions: np.ndarray
    areas: np.ndarray

    @classmethod
    def of(
        cls, dataset: PairedDataset, frames: Sequence[Frame], corners: Sequence[np.ndarray]
    ) -> "GroundTruth":
        """``corners`` are each frame's, in the pixels that the detections are in."""
        annotations = [frame.annotation for frame in frames]
        points = np.concatenate(corners)
        boxes = enclosing_boxes(points, dataset.rotated)
        stated_areas = np.concatenate([annotation.areas for annotation in annotations])
        stated_points = np.concatenate([annotation.corners for annotation in annotations])
        # An area that the file states, of a mask perhaps, holds only in the file's own pixels.
        area_holds = ~np.isnan(stated_areas) & (stated_points == points).all((1, 2))
        return cls(
            names=dataset.names,
            frames=frames,
            rotated=dataset.rotated,
            category_ids=dataset.category_ids,
            images=np.repeat(np.arange(len(frames)), [len(frame.labels) for frame in frames]),
            labels=np.concatenate([frame.labels for frame in frames]),
            corners=points,
            boxes=boxes,
            kinds=np.concatenate([annotation.kinds for annotation in annotations]),
            occlusions=np.concatenate([annotation.occlusions for annotation in annotations]),
            areas=np.where(area_holds, stated_areas, boxes[:, 2] * boxes[:, 3]),
        )

    def order_by_id(self) -> np.ndarray:
        """The frames' positions in the order of their COCO ids, or as they are without those."""
        ids = [frame.annotation.image_id for frame in self.frames]
        sortable = len(set(map(type, ids))) == 1 and None not in ids
        return np.argsort(np.array(ids), kind="stable") if sortable else np.arange(len(ids))

    def positions_of(self, names: Sequence[str], owner: object) -> np.ndarray:
        """For each of a detector's classes, the class of the same name here, or -1."""
        own = {class_key(name): position for position, name in enumerate(self.names)}
        positions = np.array([own.get(class_key(name), -1) for name in names], dtype=np.int64)
        if (positions < 0).all():
            raise InputError(
                f"{owner}: its classes ({', '.join(names[:20])}) have no name in common with the"
                f" data set's ({', '.join(self.names[:20])}); set `names` in its YAML file"
            )
        if missing := [self.names[label] for label in np.setdiff1d(self.labels, positions)]:
            log.warning(
                "%s: has no class %s, so those objects are missed", owner, ", ".join(missing)
            )
        return positions


@dataclass(frozen=True)
class PredictionTable:
    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    corners: np.ndarray | None = None  # where a result file gave quadrilaterals

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray) -> "PredictionTable":
        columns = (getattr(self, field.name) for field in dataclasses.fields(self))
        return PredictionTable(*(None if column is None else column[rows] for column in columns))  # type: ignore[arg-type]

    def upright(self) -> "PredictionTable":
        """With the upright box round each prediction."""
        if not self.boxes[:, 4].any():
            return self
        boxes = enclosing_boxes(self.outlines(), rotated=False)
        return dataclasses.replace(self, boxes=boxes, corners=None)

    def outlines(self) -> np.ndarray:
        """The corners ``[N, 4, 2]`` of each prediction."""
        if self.corners is not None:
            return self.corners
        return geometry.to_corners(torch.from_numpy(self.boxes)).numpy()
