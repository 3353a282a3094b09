"""Pictures of boxes on images."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch

from ivyolo.boxes import to_corners

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_GREY = (160, 160, 160)


@dataclass(frozen=True)
class Overlay:
    """Boxes to draw on a pair of images: detections, or labels."""

    boxes: torch.Tensor  # [N, 5]
    labels: torch.Tensor  # [N] positions in `names`; -1 gives a grey box with no name
    names: Sequence[str]
    scores: torch.Tensor | None = None
    infrared_boxes: torch.Tensor | None = None  # where the two images' pixels differ

    @property
    def in_infrared(self) -> "Overlay":
        return self if self.infrared_boxes is None else replace(self, boxes=self.infrared_boxes)


def _colour(label: int) -> tuple[int, ...]:
    hue = (0.33 + label * 0.618034) % 1
    return _GREY if label < 0 else tuple(round(255 * c) for c in colorsys.hsv_to_rgb(hue, 0.7, 1))


def draw(image: np.ndarray, found: Overlay) -> np.ndarray:
    """An RGB copy of an 8-bit image with the boxes on it."""
    picture = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image.copy()
    zoom = max(1.0, max(picture.shape[:2]) / 640)
    thickness, size = round(zoom), 0.4 * zoom
    outlines = to_corners(found.boxes).nan_to_num().clamp(-1e5, 1e5).round().to(torch.int32).numpy()
    scores = [None] * len(outlines) if found.scores is None else found.scores.tolist()
    rows = list(zip(outlines, found.labels.tolist(), scores, strict=True))
    for outline, label, score in reversed(rows):
        cv2.polylines(picture, [outline], True, _colour(label), thickness, cv2.LINE_AA)
        if label < 0:
            continue
        name = found.names[label][:40].encode(errors="replace").decode()
        text = name if score is None else f"{name} {score:.2f}"
        (width, height), _ = cv2.getTextSize(text, _FONT, size, thickness)
        x = max(0, min(int(outline[:, 0].min()), picture.shape[1] - width))
        y = max(int(outline[:, 1].min()), height + 3)
        cv2.rectangle(picture, (x, y - height - 3), (x + width, y), _colour(label), cv2.FILLED)
        cv2.putText(picture, text, (x, y - 2), _FONT, size, (0, 0, 0), thickness, cv2.LINE_AA)
    return picture


def side_by_side(
    visible: np.ndarray | None, infrared: np.ndarray | None, found: Overlay
) -> np.ndarray:
    """The views that there are, with their boxes, at the height of the first."""
    views = (visible, found), (infrared, found.in_infrared)
    pictures = [draw(image, own) for image, own in views if image is not None]
    return np.concatenate([_at_height(picture, len(pictures[0])) for picture in pictures], axis=1)


def _at_height(picture: np.ndarray, height: int) -> np.ndarray:
    if len(picture) == height:
        return picture
    width = max(1, round(picture.shape[1] * height / len(picture)))
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


def fit(picture: np.ndarray | None, size: tuple[int, int], ground: int = 0) -> np.ndarray:
    """The picture at the top left of a cell of ``size`` (width, height), as large as fits."""
    cell = np.full((size[1], size[0], 3), ground, np.uint8)
    if picture is not None:
        rows = max(1, min(size[1], round(picture.shape[0] * size[0] / picture.shape[1])))
        scaled = _at_height(picture, rows)[:, : size[0]]
        cell[:rows, : scaled.shape[1]] = scaled
    return cell


def sheet(pictures: Sequence[np.ndarray], columns: int = 2, width: int = 960) -> np.ndarray:
    """Pictures in a grid of cells ``width`` wide."""
    height = min(width, max(p.shape[0] * width // p.shape[1] for p in pictures) + 1)
    columns = min(columns, len(pictures))
    slots = [*pictures, *[None] * (-len(pictures) % columns)]
    gaps = (2, 2), (2, 2), (0, 0)
    cells = [np.pad(fit(slot, (width, height), 255), gaps, constant_values=255) for slot in slots]
    return np.vstack([np.hstack(cells[i : i + columns]) for i in range(0, len(cells), columns)])
