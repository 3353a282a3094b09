"""Generated aerial scenes, in which some objects show in only one camera."""

from pathlib import Path

import cv2
import numpy as np
import torch

from ivyolo import boxes
from ivyolo.imaging.images import write_image

NAMES = ("car", "truck", "person")
_SIDES = (22, 11), (38, 13), (8, 7)  # each class's length and width, in pixels
_WINDSCREEN = np.array([25, 30, 45])
_ENGINE = np.array([250])  # or a person's head
_ZOOM = 4  # scenes are drawn this much larger, and shrunk


def _ground(random: np.random.Generator, size: tuple[int, int], channels: int) -> np.ndarray:
    layers = (random.normal(0, 1, (n, n, channels)).astype(np.float32) for n in (4, 24))
    coarse, fine = (cv2.resize(layer, size, interpolation=cv2.INTER_CUBIC) for layer in layers)
    return (9 * coarse + 4 * fine).reshape(size[1], size[0], channels)


def _paint(
    image: np.ndarray,
    box: np.ndarray,
    level: np.ndarray,
    offset: float = 0,
    length: float = 1,
    width: float = 1,
) -> None:
    """Fill a box, or a part of it whose offset along it and whose sides are shares of the box's."""
    cx, cy, w, h, angle = box
    centre = cx + offset * w * np.cos(angle), cy + offset * w * np.sin(angle)
    corners = boxes.to_corners(torch.tensor([*centre, w * length, h * width, angle])).numpy()
    cv2.fillConvexPoly(image, np.rint(corners * _ZOOM - 0.5).astype(np.int32), level.tolist())


def make_scene(
    random: np.random.Generator, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]:
    """A visible and an infrared image, with boxes and labels. A quarter of the objects are lost in
    shadow, and a quarter are as cold as the ground."""
    large = size[0] * _ZOOM, size[1] * _ZOOM
    visible = _ground(random, large, 3) + random.uniform(70, 130) * np.array(
        [1, 1.08, 0.9], np.float32
    )
    infrared = _ground(random, large, 1) + np.float32(random.uniform(50, 100))
    placed: list[np.ndarray] = []
    labels = []
    for label in random.integers(len(NAMES), size=random.integers(5, 12)).tolist():
        sides = np.multiply(_SIDES[label], random.uniform(0.85, 1.2))
        margin = min(sides[0] / 2, min(size) / 2)
        box = np.array(
            [*random.uniform(margin, np.subtract(size, margin)), *sides, random.uniform(0, 6.3)]
        )
        if any(np.hypot(*(box - other)[:2]) < (box[2] + other[2]) / 2 + 3 for other in placed):
            continue
        placed.append(box)
        labels.append(label)
        chance = random.random()
        if chance > 0.25:
            _paint(visible, box, random.permutation([235, random.uniform(0, 235), 30]))
            if NAMES[label] != "person":
                _paint(visible, box, _WINDSCREEN, offset=0.2, length=0.16, width=0.8)
        if chance < 0.75:
            _paint(infrared, box, random.uniform(160, 210, 1))
            _paint(infrared, box, _ENGINE, offset=0.3, length=0.3, width=0.6)

    def finished(image: np.ndarray) -> np.ndarray:
        small = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        return (small + random.normal(0, 3, small.shape)).clip(0, 255).astype(np.uint8)

    return finished(visible), finished(infrared), np.array(placed), labels


def write_scenes(
    folder: Path, train: int, val: int, size: tuple[int, int] = (160, 128), rotated: bool = True
) -> Path:
    """Write a data set in a YOLO-style layout, and return its YAML file."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for kind in ("visible", "infrared", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            visible, infrared, objects, labels = make_scene(random, size)
            name = f"{split}/{split}{index:04}"
            write_image(folder / "visible" / f"{name}.png", visible)
            write_image(folder / "infrared" / f"{name}.png", infrared)
            points = boxes.to_corners(torch.from_numpy(objects))
            if not rotated:
                points = boxes.enclose(points, rotated=False)[:, :4].unflatten(1, (2, 2))
            rows = np.column_stack((labels, (points / torch.tensor(size)).flatten(1)))
            np.savetxt(folder / "labels" / f"{name}.txt", rows, "%.6g")
    settings = folder / "data.yaml"
    settings.write_text(f"train: visible/train\nval: visible/val\nnames: [{', '.join(NAMES)}]\n")
    return settings
