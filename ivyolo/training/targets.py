"""What becomes of a sample's boxes when its image is cut. Label -1 marks an ignore region."""

import numpy as np

from ivyolo.imaging.images import Size

MOST_TARGETS = 500  # of one sample in one step: the loss's memory grows with them
_LEAST_VISIBLE = 0.3  # a box of which less shows becomes an ignore region


def _half_extents(boxes: np.ndarray) -> np.ndarray:
    """Half the width and height of the upright rectangle round each box."""
    cos, sin = np.abs(np.cos(boxes[:, 4:])), np.abs(np.sin(boxes[:, 4:]))
    sides = boxes[:, 2:4]
    return (sides * cos + sides[:, ::-1] * sin) / 2


def crop_targets(
    boxes: np.ndarray, labels: np.ndarray, size: Size, rotated: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boxes that show in an image of ``size``, their labels, and the mask that chose them.

    An upright box is cut at the image's edge. A rotated one keeps its shape.
    """
    half_extents = _half_extents(boxes)
    low = (boxes[:, :2] - half_extents).clip(0, size)
    high = (boxes[:, :2] + half_extents).clip(0, size)
    visible_share = (high - low).prod(1) / (4 * half_extents.prod(1)).clip(1e-9)
    if not rotated:
        boxes = np.column_stack(((low + high) / 2, high - low, boxes[:, 4]))
    shows = visible_share > 0
    labels = np.where(visible_share >= _LEAST_VISIBLE, labels, -1)
    return boxes[shows].astype(np.float32), labels[shows], shows


def limit_targets(
    boxes: np.ndarray, labels: np.ndarray, size: Size, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """At most ``MOST_TARGETS`` boxes: those in a random horizontal band of the image.

    Ignore regions cover the other boxes, above the band and below it, so that they are not learnt
    as background.
    """
    if len(boxes) <= MOST_TARGETS:
        return boxes, labels
    count = MOST_TARGETS - 2
    order = np.argsort(boxes[:, 1], kind="stable")
    # A band that would overhang is moved inside, so the first and last boxes get their turn.
    start = np.clip(random.integers(-count, len(boxes)), 0, len(boxes) - count)
    above, band, below = np.split(order, [start, start + count])
    half_heights = _half_extents(boxes)[:, 1]
    width, height = size
    end_of_above = (boxes[above, 1] + half_heights[above]).max(initial=0)
    start_of_below = (boxes[below, 1] - half_heights[below]).min(initial=height)
    regions = [
        (width / 2, (top + bottom) / 2, width, bottom - top, 0)
        for top, bottom in ((0, end_of_above), (start_of_below, height))
    ]
    return np.concatenate((boxes[band], regions), dtype=np.float32), np.append(
        labels[band], [-1, -1]
    )
