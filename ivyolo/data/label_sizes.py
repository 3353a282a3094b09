"""What to do with labels that state another size than their image has."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ivyolo.data.dataset import Skipped
from ivyolo.data.description import Conventions
from ivyolo.data.formats.annotation import LABEL, Rows
from ivyolo.data.pairing import ImagePair
from ivyolo.imaging.images import Size

log = logging.getLogger(__name__)

_ASPECT_TOLERANCE = 0.01


@dataclass(slots=True)
class SizedEntry:
    """A frame's images and labels, with the size of the image that the labels were drawn on."""

    pair: ImagePair
    rows: Rows
    values: "array[float]"  # those of `rows`, or a changed copy
    labelled_camera: str | None
    image_size: Size | None  # None if the labels are fractions, or there are no labels or images

    def editable_records(self) -> np.ndarray:
        """``values`` as LABEL records. Changing them leaves ``rows`` as it was read."""
        if self.values is self.rows.values:
            self.values = self.values[:]
        return np.frombuffer(self.values, LABEL)


def fit_to_images(
    entries: Sequence[SizedEntry], rules: Conventions, skipped: list[Skipped], notes: list[str]
) -> list[SizedEntry]:
    """Bring labels that state another size into their image's pixels, or leave their frames out.

    Either the images were resized after labelling, or the stated size is stale. All the frames with
    the same two sizes decide together: the reading that leaves fewer boxes outside is taken.
    """
    groups = defaultdict(list)
    for item in entries:
        stated = item.rows.size
        if stated and item.image_size and stated != item.image_size:
            groups[stated, item.image_size].append(item)

    undecided = set()
    for (stated, actual), group in groups.items():
        problem = (
            f"the labels are for {stated[0]}x{stated[1]}, but the image is {actual[0]}x{actual[1]}"
        )
        if outcome := _fit_group(group, stated, actual, rules):
            others = f" and {len(group) - 1} more" if len(group) > 1 else ""
            notes.append(f"{group[0].rows.path}{others}: {problem}; {outcome}")
            log.warning("%s", notes[-1])
            continue
        advice = (
            "write `stated_size: scale` in a YAML file if it was resized after labelling, or"
            " `stated_size: ignore` if the boxes are in its own pixels"
        )
        for item in group:
            undecided.add(id(item))
            detail = f"{item.rows.path}: {problem}; {advice}"
            skipped.append(Skipped("labels for another size of image", detail))
    return [item for item in entries if id(item) not in undecided]


def _fit_group(
    group: Sequence[SizedEntry], stated: Size, actual: Size, rules: Conventions
) -> str | None:
    """Returns what was done, or None if the labels can be read in either way."""
    all_records = [item.editable_records() for item in group]
    centres = np.concatenate([records["corners"].mean(axis=1) for records in all_records])

    def outside(size: Size, start: int = 0) -> int:
        return int(((centres < start) | (centres > np.add(size, start))).any(axis=1).sum())

    unchanged = "its boxes are taken to be in the image's own pixels"
    margin = rules.margin
    if margin and (stated, actual) == (margin.size, margin.inner_size):
        if rules.stated_size == "ignore" or outside(actual) <= outside(actual, margin.width):
            return unchanged
        for records in all_records:
            records["corners"] -= margin.width
        return "its boxes are shifted by the margin that was cut off"

    reading = rules.stated_size
    scale = np.divide(actual, stated)
    same_aspect = abs(scale[0] / scale[1] - 1) <= _ASPECT_TOLERANCE
    if reading is None and outside(actual) < outside(stated):
        reading = "ignore"
    elif reading is None and outside(stated) < outside(actual) and same_aspect:
        reading = "scale"
    if reading != "scale":
        return reading and unchanged
    for records in all_records:
        records["corners"] *= scale
        records["area"] *= scale.prod()
    cause = "" if rules.stated_size else "a box lies outside the image, so "
    return f"{cause}its boxes are scaled to the image"
