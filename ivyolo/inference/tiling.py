"""Cutting a large frame into overlapping tiles, and merging what is found in them.

Slicing follows Akyon et al., "Slicing Aided Hyper Inference" (2022). In the merge, two boxes from
different views are one object if they agree within the region that both views show.
An object takes its box from a view that shows it whole, or else from the union of its fragments.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ivyolo import boxes as geometry
from ivyolo import ops
from ivyolo.imaging.images import Size
from ivyolo.inference.engine import Limits
from ivyolo.inference.pairs import Objects

OVERLAP = 0.25  # the least that neighbouring tiles share, as a fraction of their side
_SEAM_MARGIN = 0.01  # a box this near a seam counts as cut by it, as a fraction of a tile's side
_SAME_OBJECT_IOU = 0.5
_LEAST_WHOLE_SCORE = 0.5  # of its best fragment's score, for an uncut box to stand for an object


def tile_grid(size: Size, tile_size: int) -> np.ndarray:
    """``[T, 4]`` int64: left, top, right and bottom of evenly spaced tiles that cover ``size``.

    All have one size: ``tile_size`` square, or as wide or high as the frame where that is less.
    """
    width, height = min(size[0], tile_size), min(size[1], tile_size)

    def starts(slack: int) -> list[int]:
        steps = math.ceil(slack / (tile_size * (1 - OVERLAP)))
        return np.linspace(0, slack, steps + 1).round().astype(int).tolist()

    lefts, tops = starts(size[0] - width), starts(size[1] - height)
    return np.array([(x, y, x + width, y + height) for y in tops for x in lefts], np.int64)


class _View(NamedTuple):
    """What one tile, or the whole frame, contributes. Everything is in the frame's pixels."""

    region: np.ndarray  # [4]: left, top, right, bottom
    boxes: np.ndarray  # [N, 5]
    xyxy: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    cut: np.ndarray  # [N] bool: the box reaches a seam, so it may be a fragment

    def only(self, mask: np.ndarray) -> "_View":
        return _View(
            self.region,
            self.boxes[mask],
            self.xyxy[mask],
            self.scores[mask],
            self.labels[mask],
            self.cut[mask],
        )


def merge_tiles(
    tiles: np.ndarray,
    in_tiles: Sequence[Objects],
    in_frame: Objects,
    limits: Limits,
    frame_limit: int | None,
) -> Objects:
    """One list of a frame's objects, from those of each of its ``tiles`` and of the whole of it."""
    frame = np.concatenate(([0, 0], tiles[:, 2:].max(0)))
    tile_size = (tiles[0, 2:] - tiles[0, :2]).max()
    margin = _SEAM_MARGIN * tile_size
    # The part of each tile that is clear of its seams. The frame's own border is no seam.
    clear = np.where(tiles == frame, np.inf, -margin) * [-1, -1, 1, 1] + tiles

    views = []
    for region, clear_region, objects in zip(tiles, clear, in_tiles, strict=True):
        boxes = objects.boxes.copy()
        boxes[:, :2] += region[:2]
        xyxy = _to_xyxy(boxes)
        cut = ~_lies_within(xyxy, clear_region[None])
        # A fragment is of no use where a neighbouring tile shows the same place clear of seams.
        useful = ~(cut & _lies_within(xyxy, clear[_overlaps(tiles, region)]))
        views.append(_View(region, boxes, xyxy, objects.scores, objects.labels, cut).only(useful))

    # The whole frame is too coarse to be trusted with what a tile shows whole, unless the object
    # fills much of that tile, and so may be larger than those of training.
    xyxy = _to_xyxy(in_frame.boxes)
    large = (xyxy[:, 2:] - xyxy[:, :2]).max(1) > tile_size / 2
    useful = large | ~_lies_within(xyxy, clear)
    cut = np.zeros(len(xyxy), bool)
    views.append(
        _View(frame, in_frame.boxes, xyxy, in_frame.scores, in_frame.labels, cut).only(useful)
    )

    boxes, scores, labels = _join(views, limits.class_agnostic)
    kept = ops.nms_rotated(
        torch.from_numpy(boxes),
        torch.from_numpy(scores),
        limits.iou,
        None if limits.class_agnostic else torch.from_numpy(labels),
    ).numpy()
    truncated = len(kept[:frame_limit]) < len(kept) or any(part.truncated for part in in_tiles)
    kept = kept[:frame_limit]
    return Objects(boxes[kept], scores[kept], labels[kept], truncated)


def _join(views: list[_View], class_agnostic: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boxes, scores and labels left when the boxes of each object have been made one."""
    boxes = np.concatenate([view.boxes for view in views])
    scores = np.concatenate([view.scores for view in views])
    labels = np.concatenate([view.labels for view in views])
    cut = np.concatenate([view.cut for view in views])
    view_of = np.repeat(np.arange(len(views)), [len(view.scores) for view in views])
    matches = _matches(views, class_agnostic)

    keep = np.ones(len(boxes), bool)
    grouped: set[int] = set()
    for best in sorted(matches, key=lambda index: (-scores[index], index)):
        if best in grouped:
            continue
        # Gather at most one box from each view. Only fragments lead on to further views.
        group = [best]
        grouped.add(best)
        for member in group:
            if member != best and not (cut[best] and cut[member]):
                continue
            for other in sorted(matches[member], key=lambda index: -scores[index]):
                if other not in grouped and view_of[other] not in view_of[group]:
                    grouped.add(other)
                    group.append(other)
        keep[group[1:]] = False

        least_score = _LEAST_WHOLE_SCORE * scores[best]
        whole = [member for member in group if not cut[member] and scores[member] >= least_score]
        if whole:
            boxes[best] = boxes[max(whole, key=lambda index: scores[index])]
        else:
            boxes[best] = _union(boxes[group])
    return boxes[keep], scores[keep], labels[keep]


def _matches(views: list[_View], class_agnostic: bool) -> dict[int, list[int]]:
    """For each box, those of other views that show its object. Indices run through all views."""
    regions = np.stack([view.region for view in views])
    offsets = np.cumsum([0, *(len(view.scores) for view in views)])
    matches = defaultdict(list)
    for a, first in enumerate(views):
        for b in np.flatnonzero(_overlaps(regions[:a], first.region)):
            rows, columns = _same_objects(first, views[b], class_agnostic)
            for i, j in zip(
                (rows + offsets[a]).tolist(), (columns + offsets[b]).tolist(), strict=True
            ):
                matches[i].append(j)
                matches[j].append(i)
    return matches


def _same_objects(
    first: _View, second: _View, class_agnostic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the pairs of boxes that agree within the region that both views show."""
    low = np.maximum(first.region[:2], second.region[:2])
    high = np.minimum(first.region[2:], second.region[2:])
    shared = np.concatenate((low, high))
    rows = np.flatnonzero(_overlaps(first.xyxy, shared))
    columns = np.flatnonzero(_overlaps(second.xyxy, shared))
    if not len(rows) or not len(columns):
        return rows[:0], columns[:0]

    shared_box = np.array([[*(low + high) / 2, *(high - low), 0]], np.float32)
    first_areas = _intersections(first.boxes[rows], shared_box)
    second_areas = _intersections(shared_box, second.boxes[columns])
    common = _intersections(first.boxes[rows], second.boxes[columns])
    same = common > _SAME_OBJECT_IOU * (first_areas + second_areas - common)
    if not class_agnostic:
        same &= first.labels[rows, None] == second.labels[columns]
    i, j = same.nonzero()
    return rows[i], columns[j]


def _intersections(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """``[N, M]``: the area that each two boxes have in common."""
    iou = ops.box_iou_rotated(torch.from_numpy(boxes1), torch.from_numpy(boxes2)).numpy()
    summed_areas = boxes1[:, 2:4].prod(1)[:, None] + boxes2[:, 2:4].prod(1)
    return summed_areas * iou / (1 + iou)


def _union(fragments: np.ndarray) -> np.ndarray:
    """The smallest box round all ``fragments`` that has the angle of the largest of them."""
    angle = torch.tensor(fragments[fragments[:, 2:4].prod(1).argmax(), 4])
    points = geometry.to_corners(torch.from_numpy(fragments)).flatten(0, 1)
    x, y = geometry.rotate(points[:, 0], points[:, 1], -angle)
    cx, cy = geometry.rotate((x.min() + x.max()) / 2, (y.min() + y.max()) / 2, angle)
    return torch.stack((cx, cy, x.max() - x.min(), y.max() - y.min(), angle)).numpy()


def _to_xyxy(boxes: np.ndarray) -> np.ndarray:
    return geometry.to_xyxy(torch.from_numpy(boxes)).numpy()


def _overlaps(rectangles: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Which ``rectangles`` ``[N, 4]`` reach into ``region``."""
    reaches = (rectangles[:, :2] < region[2:]) & (rectangles[:, 2:] > region[:2])
    return reaches[:, 0] & reaches[:, 1]


def _lies_within(rectangles: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Which ``rectangles`` ``[N, 4]`` lie wholly inside one of ``regions`` ``[M, 4]``."""
    rectangles = rectangles[:, None]
    inside = (rectangles[..., :2] >= regions[:, :2]) & (rectangles[..., 2:] <= regions[:, 2:])
    return (inside[..., 0] & inside[..., 1]).sum(1) > 0
