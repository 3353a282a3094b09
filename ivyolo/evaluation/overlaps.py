"""Which predictions touch which ground-truth boxes, and by how much."""

from typing import NamedTuple

import numpy as np
import torch

from ivyolo import ops
from ivyolo.data.tables import GroundTruth, PredictionTable

_CELLS_AT_ONCE = 1 << 22


class Pairs(NamedTuple):
    """The rows of a prediction and of a ground-truth box, and their overlap."""

    predictions: np.ndarray
    ground_truths: np.ndarray
    overlaps: np.ndarray

    def where(self, rows: np.ndarray) -> "Pairs":
        """Those that a mask or a list of indices picks."""
        return Pairs(self.predictions[rows], self.ground_truths[rows], self.overlaps[rows])


def touching(predictions: PredictionTable, ground_truth: GroundTruth) -> Pairs:
    """The IoU of each prediction with each box of its image and class that it overlaps at all.

    ``predictions`` are in the order of their images.
    """
    images = np.arange(len(ground_truth.frames) + 1)
    predicted_starts = np.searchsorted(predictions.images, images).tolist()
    labelled_starts = np.searchsorted(ground_truth.images, images).tolist()
    predicted = torch.from_numpy(predictions.boxes)
    labelled = torch.from_numpy(ground_truth.boxes)
    parts = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for image in range(len(ground_truth.frames)):
        low, high = labelled_starts[image : image + 2]
        if low == high:
            continue
        step = _CELLS_AT_ONCE // (high - low)
        for first in range(predicted_starts[image], predicted_starts[image + 1], step):
            last = min(first + step, predicted_starts[image + 1])
            iou = ops.box_iou_rotated(predicted[first:last], labelled[low:high]).numpy().ravel()
            cells = np.flatnonzero(iou > 0)
            rows, columns = np.divmod(cells, high - low)
            parts.append(Pairs(rows + first, columns + low, iou[cells]))
    pairs = Pairs._make(map(np.concatenate, zip(*parts, strict=True)))
    same_class = predictions.labels[pairs.predictions] == ground_truth.labels[pairs.ground_truths]
    return pairs.where(same_class)


def with_coverage(
    pairs: Pairs, predictions: PredictionTable, ground_truth: GroundTruth, regions: np.ndarray
) -> Pairs:
    """For ignore ``regions``, the overlap becomes the share of the prediction that they cover."""
    rows = np.flatnonzero(regions[pairs.ground_truths])
    predicted_area = predictions.boxes[pairs.predictions[rows], 2:4].prod(1)
    region_area = ground_truth.boxes[pairs.ground_truths[rows], 2:4].prod(1)
    overlaps = pairs.overlaps.copy()
    intersection = overlaps[rows] * (predicted_area + region_area) / (1 + overlaps[rows])
    # Rounded, so that a share of exactly one half survives being derived from the IoU.
    overlaps[rows] = (intersection / predicted_area).round(12)
    return pairs._replace(overlaps=overlaps)


def quadrilateral_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of paired quadrilaterals ``[N, 4, 2]``, which need not be rectangles or convex."""
    origin = first.mean(1, keepdims=True)
    first, second = first - origin, second - origin
    intersection = _intersection(first, second)
    union = _area(first) + _area(second) - intersection
    return (intersection / np.maximum(union, 1e-300)).round(12)


def _area(corners: np.ndarray) -> np.ndarray:
    """Half the cross product of the diagonals."""
    x0, y0 = (corners[:, 2] - corners[:, 0]).T
    x1, y1 = (corners[:, 3] - corners[:, 1]).T
    return np.abs(x0 * y1 - y0 * x1) / 2


class _Edges(NamedTuple):
    x0: np.ndarray
    y0: np.ndarray
    x1: np.ndarray
    y1: np.ndarray

    @classmethod
    def of(cls, corners: np.ndarray, new_axis: int) -> "_Edges":
        start = np.expand_dims(corners, new_axis)
        end = np.expand_dims(np.roll(corners, -1, 1), new_axis)
        return cls(start[..., 0], start[..., 1], end[..., 0], end[..., 1])

    def height_at(self, x: np.ndarray) -> np.ndarray:
        return self.y0 + (x - self.x0) / (self.x1 - self.x0) * (self.y1 - self.y0)


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A polygon is the signed sum of the strips under its edges.

    So an intersection is the signed sum, over the 4 x 4 pairs of edges, of the area under the
    lower of the two.
    """
    a = _Edges.of(first, new_axis=2)
    b = _Edges.of(second, new_axis=1)
    left = np.maximum(np.minimum(a.x0, a.x1), np.minimum(b.x0, b.x1))
    right = np.minimum(np.maximum(a.x0, a.x1), np.maximum(b.x0, b.x1))
    sign = np.sign(a.x1 - a.x0) * np.sign(b.x1 - b.x0)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        a_left, a_right = a.height_at(left), a.height_at(right)
        b_left, b_right = b.height_at(left), b.height_at(right)
        # min(a, b) is (a + b - |a - b|) / 2. Where the edges cross, |a - b| is two triangles.
        left_gap, right_gap = a_left - b_left, a_right - b_right
        gaps = np.abs(left_gap) + np.abs(right_gap)
        crossing = left_gap * right_gap < 0
        mean_gap = np.where(crossing, (left_gap**2 + right_gap**2) / gaps, gaps) / 2
        mean_height = (a_left + a_right + b_left + b_right) / 4 - mean_gap / 2
        return np.abs(np.where(right > left, sign * (right - left) * mean_height, 0).sum((1, 2)))
