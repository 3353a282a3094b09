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
        table = np.concatenate([frame.annotation.table for frame in frames])
        points = np.concatenate(corners)
        parts = torch.from_numpy(points).split(1 << 16)
        boxes = torch.cat([geometry.enclose(part, dataset.rotated) for part in parts]).numpy()
        # An area that the file states, of a mask perhaps, holds only in the file's own pixels.
        stated = ~np.isnan(table[:, 10]) & (table[:, :8] == points.reshape(-1, 8)).all(1)
        return cls(
            *(dataset.names, frames, dataset.rotated, dataset.category_ids),
            images=np.repeat(np.arange(len(frames)), [len(frame.labels) for frame in frames]),
            labels=np.concatenate([frame.labels for frame in frames]),
            corners=points,
            boxes=boxes,
            kinds=table[:, 8],
            occlusions=table[:, 9],
            areas=np.where(stated, table[:, 10], boxes[:, 2] * boxes[:, 3]),
        )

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

    def outlines(self) -> np.ndarray:
        if self.corners is not None:
            return self.corners
        return geometry.to_corners(torch.from_numpy(self.boxes)).numpy()
