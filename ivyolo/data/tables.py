"""The labels and the detections of a whole split, each as flat arrays in float64."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ivyolo import boxes as geometry
from ivyolo.data.dataset import Frame, PairedDataset
from ivyolo.data.formats.annotation import Kind

_BOXES_AT_ONCE = 1 << 16


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """The corners ``[N, 4, 2]`` of boxes ``[N, 5]``."""
    return geometry.to_corners(torch.from_numpy(boxes)).numpy()


def enclosing_boxes(corners: np.ndarray, rotated: bool) -> np.ndarray:
    """The smallest box round each quadrilateral ``[N, 4, 2]``, a part at a time to save memory."""
    parts = torch.from_numpy(corners).split(_BOXES_AT_ONCE)
    return torch.cat([geometry.enclose(part, rotated) for part in parts]).numpy()


def has_coco_ids(frames: Sequence[Frame]) -> bool:
    """Whether the frames' labels came from a COCO file."""
    return all(frame.annotation.image_id is not None for frame in frames)


def order_by_id(frames: Sequence[Frame]) -> np.ndarray:
    """The frames' positions in the order of their COCO ids, or as they are without those."""
    ids = [frame.annotation.image_id for frame in frames]
    sortable = has_coco_ids(frames) and len(set(map(type, ids))) == 1
    return np.argsort(np.array(ids), kind="stable") if sortable else np.arange(len(ids))


@dataclass(frozen=True)
class GroundTruth:
    """A row for each label, in the order of their images."""

    names: Sequence[str]
    frames: Sequence[Frame]
    rotated: bool
    images: np.ndarray  # positions in `frames`
    labels: np.ndarray  # positions in `names`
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
        table = cls(
            names=dataset.names,
            frames=frames,
            rotated=dataset.rotated,
            images=np.repeat(np.arange(len(frames)), [len(frame.labels) for frame in frames]),
            labels=np.concatenate([frame.labels for frame in frames]),
            corners=points,
            boxes=boxes,
            kinds=np.concatenate([annotation.kinds for annotation in annotations]),
            occlusions=np.concatenate([annotation.occlusions for annotation in annotations]),
            areas=np.where(area_holds, stated_areas, boxes[:, 2] * boxes[:, 3]),
        )
        return table._with_a_region_for_each_class()

    def __getitem__(self, rows: np.ndarray) -> "GroundTruth":
        return replace(
            self,
            images=self.images[rows],
            labels=self.labels[rows],
            corners=self.corners[rows],
            boxes=self.boxes[rows],
            kinds=self.kinds[rows],
            occlusions=self.occlusions[rows],
            areas=self.areas[rows],
        )

    def _with_a_region_for_each_class(self) -> "GroundTruth":
        """Matching is by class, so an area that is ignored for all is repeated for each."""
        for_all = self.kinds == Kind.DONT_CARE
        table = self[np.repeat(np.arange(len(for_all)), np.where(for_all, len(self.names), 1))]
        repeated = table.kinds == Kind.DONT_CARE
        table.labels[repeated] = np.tile(np.arange(len(self.names)), for_all.sum())
        table.kinds[repeated] = Kind.REGION
        return table


@dataclass(frozen=True)
class PredictionTable:
    """A row for each detection, in any order."""

    images: np.ndarray  # positions in the ground truth's frames
    labels: np.ndarray  # positions in its names
    scores: np.ndarray
    boxes: np.ndarray
    corners: np.ndarray | None = None  # quadrilaterals, which need not be the boxes' corners

    @classmethod
    def of_corners(
        cls,
        images: np.ndarray,
        labels: np.ndarray,
        scores: np.ndarray,
        corners: np.ndarray,
        rotated: bool,
    ) -> "PredictionTable":
        """From quadrilaterals ``[N, 4, 2]``. Unless ``rotated``, they become upright boxes."""
        boxes = enclosing_boxes(corners, rotated)
        return cls(images, labels, scores, boxes, corners if rotated else None)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray) -> "PredictionTable":
        corners = None if self.corners is None else self.corners[rows]
        return PredictionTable(
            self.images[rows], self.labels[rows], self.scores[rows], self.boxes[rows], corners
        )

    def outlines(self) -> np.ndarray:
        """The corners ``[N, 4, 2]`` of each prediction."""
        return corners_of(self.boxes) if self.corners is None else self.corners

    def upright(self) -> "PredictionTable":
        """With the upright box round each prediction."""
        if self.corners is None and not self.boxes[:, 4].any():
            return self
        return self.of_corners(self.images, self.labels, self.scores, self.outlines(), False)

    def mapped(self, homographies: np.ndarray, rotated: bool) -> "PredictionTable":
        """Through each image's matrix, of ``[images, 3, 3]``."""
        distinct, of_image = np.unique(homographies, axis=0, return_inverse=True)
        if np.array_equal(distinct, np.eye(3)[None]):
            return self
        corners = self.outlines().copy()
        for index, matrix in enumerate(torch.from_numpy(distinct)):
            rows = of_image.ravel()[self.images] == index
            corners[rows] = geometry.project(torch.from_numpy(corners[rows]), matrix).numpy()
        return self.of_corners(self.images, self.labels, self.scores, corners, rotated)
