"""Which detections touch which labels, and by how much."""

from typing import NamedTuple

import numpy as np
import torch

from ivyolo import ops
from ivyolo.data.tables import GroundTruth, PredictionTable

_CELLS_AT_ONCE = 1 << 22


class Pairs(NamedTuple):
    detections: np.ndarray
    truths: np.ndarray
    overlaps: np.ndarray

    def where(self, rows: np.ndarray) -> "Pairs":
        return Pairs(self.detections[rows], self.truths[rows], self.overlaps[rows])


def touching(found: PredictionTable, truth: GroundTruth) -> Pairs:
    """The IoU of each detection with each label of its image and class that it overlaps at all.

    ``found`` is in the order of its images.
    """
    images = np.arange(len(truth.frames) + 1)
    starts, truth_starts = (np.searchsorted(t.images, images).tolist() for t in (found, truth))
    boxes, truth_boxes = torch.from_numpy(found.boxes), torch.from_numpy(truth.boxes)
    parts = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for image in images[:-1].tolist():
        low, high = truth_starts[image : image + 2]
        step = _CELLS_AT_ONCE // max(high - low, 1)
        for first in range(starts[image], starts[image + 1], step) if high > low else ():
            last = min(first + step, starts[image + 1])
            iou = ops.box_iou_rotated(boxes[first:last], truth_boxes[low:high]).numpy().ravel()
            cells = np.flatnonzero(iou > 0)
            rows, columns = np.divmod(cells, high - low)
            parts.append((rows + first, columns + low, iou[cells]))
    pairs = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
    return pairs.where(found.labels[pairs.detections] == truth.labels[pairs.truths])


def with_cover(
    pairs: Pairs, found: PredictionTable, truth: GroundTruth, regions: np.ndarray
) -> Pairs:
    """For labels that are ``regions``, the overlap becomes the covered share of the detection."""
    rows = np.flatnonzero(regions[pairs.truths])
    own = found.boxes[pairs.detections[rows], 2:4].prod(1)
    other = truth.boxes[pairs.truths[rows], 2:4].prod(1)
    overlaps = pairs.overlaps.copy()
    # Rounded, so that a share of exactly one half is not lost to the way round through the IoU.
    overlaps[rows] = (overlaps[rows] * (own + other) / (1 + overlaps[rows]) / own).round(12)
    return pairs._replace(overlaps=overlaps)


def quadrilateral_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of paired quadrilaterals ``[N, 4, 2]``, which need not be rectangles or convex.

    A polygon is the signed sum of the strips under its edges. So an intersection is the signed sum,
    over pairs of edges, of the area under the lower of the two.
    """
    origin = first.mean(1, keepdims=True)
    first, second = first - origin, second - origin

    def shared(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        edges = [
            (np.expand_dims(p, axis), np.expand_dims(np.roll(p, -1, 1), axis))
            for p, axis in ((a, 2), (b, 1))
        ]
        left = np.maximum(*(np.minimum(p[..., 0], q[..., 0]) for p, q in edges))
        right = np.minimum(*(np.maximum(p[..., 0], q[..., 0]) for p, q in edges))
        sign = np.multiply(*(np.sign(q[..., 0] - p[..., 0]) for p, q in edges))
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            (a0, a1), (b0, b1) = (
                [
                    p[..., 1] + (x - p[..., 0]) / (q - p)[..., 0] * (q - p)[..., 1]
                    for x in (left, right)
                ]
                for p, q in edges
            )
            gap0, gap1 = a0 - b0, a1 - b1
            spread = np.abs(gap0) + np.abs(gap1)
            mean_gap = np.where(gap0 * gap1 < 0, (gap0**2 + gap1**2) / spread, spread) / 2
            lower = (a0 + a1 + b0 + b1) / 4 - mean_gap / 2
            return np.abs(np.where(right > left, sign * (right - left) * lower, 0).sum((1, 2)))

    def area(p: np.ndarray) -> np.ndarray:
        (x0, y0), (x1, y1) = (p[:, 2] - p[:, 0]).T, (p[:, 3] - p[:, 1]).T
        return np.abs(x0 * y1 - y0 * x1) / 2

    both = shared(first, second)
    return (both / np.maximum(area(first) + area(second) - both, 1e-300)).round(12)
