"""The pictures that a run leaves, to be checked by eye."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ivyolo.data.dataset import PairedDataset
from ivyolo.imaging import drawing
from ivyolo.imaging.images import Size, write_image
from ivyolo.inference.detector import Detector
from ivyolo.training.augment import Plan, render

_SHOWN = 8


def save_batch(path: Path, plan: Plan, canvas: Size, names: Sequence[str]) -> None:
    images = (render(plan, canvas) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).numpy()
    pictures = []
    for image, boxes, labels in zip(images[:_SHOWN], plan.boxes, plan.labels, strict=False):
        real = boxes[:, 2] > 0
        views = np.ascontiguousarray(image[..., :3]), np.ascontiguousarray(image[..., 3])
        pictures.append(
            drawing.side_by_side(*views, drawing.Overlay(boxes[real], labels[real], names))
        )
    write_image(path, drawing.sheet(pictures))


def save_detections(path: Path, detector: Detector, dataset: PairedDataset) -> None:
    pictures = [
        drawing.side_by_side(s.visible, s.infrared, detector(s.visible, s.infrared).overlay())
        for s in dataset.examples(_SHOWN)
    ]
    write_image(path, drawing.sheet(pictures))
