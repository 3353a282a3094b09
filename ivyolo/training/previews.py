"""The pictures that a run leaves, to be checked by eye."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ivyolo.data.dataset import PairedDataset
from ivyolo.imaging import drawing
from ivyolo.imaging.images import Size, write_image
from ivyolo.inference.detector import Detector
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import InputSettings
from ivyolo.training.loader import Loader
from ivyolo.training.render import RawBatch, render

_SHOWN = 8
_STRIPE_COLOUR = (220, 60, 60)
_STRIPE_PERIOD = 12  # pixels


def save_batch(path: Path, loader: Loader) -> None:
    """Draw augmented images with their labels.

    Red stripes cover each part of a mosaic in which a camera was dropped.
    """
    batch, files = loader.example(_SHOWN)
    canvas, dataset = loader.samples.canvas, loader.samples.dataset
    images = (render(batch, canvas) * 255).round().to(torch.uint8)
    striped = _dropped_areas(batch, canvas).numpy() & _stripes(canvas)
    pictures, titles = [], []
    for index, image in enumerate(images.permute(0, 2, 3, 1).numpy()):
        views = {"visible": image[..., :3].copy(), "infrared": image[..., 3:].repeat(3, axis=2)}
        dropped = []
        for (camera, view), stripes in zip(views.items(), striped[index], strict=True):
            if stripes.any():
                view[stripes] = _STRIPE_COLOUR
                dropped.append(f"{camera} dropped")
        is_box = batch.boxes[index, :, 2] > 0
        labels = drawing.Overlay(
            batch.boxes[index, is_box], batch.labels[index, is_box], dataset.names
        )
        visible = views["visible"] if dataset.cameras != "infrared" else None
        infrared = views["infrared"] if dataset.cameras != "visible" else None
        pictures.append(drawing.side_by_side(visible, infrared, labels))
        samples = dict.fromkeys(batch.quadrants[index, :, 2].long().tolist())
        title = ", ".join(files[sample] for sample in samples)
        titles.append(f"[stripes: {', '.join(dropped)}] {title}" if dropped else title)
    write_image(path, drawing.sheet(pictures, titles=titles))


def _dropped_areas(batch: RawBatch, canvas: Size) -> torch.Tensor:
    """``[B, 2, H, W]``: where each camera is dropped, so that its pixels have no effect."""
    is_dropped = (batch.colours[..., :-1] == 0).all(-1)
    marks = torch.zeros_like(batch.colours)
    marks[..., -1] = is_dropped.float()
    return render(batch._replace(colours=marks), canvas)[:, [0, 3]] > 0.5


def _stripes(canvas: Size) -> np.ndarray:
    width, height = canvas
    return np.add.outer(np.arange(height), np.arange(width)) % _STRIPE_PERIOD == 0


def save_detections(
    path: Path, checkpoint: Checkpoint, dataset: PairedDataset, device: torch.device, tile: bool
) -> None:
    """Draw the detections in some of the frames, over their labels as white outlines."""
    # The data set has already registered the images and converted their levels.
    detector = Detector(replace(checkpoint, input_settings=InputSettings()), device=device)
    pictures, titles = [], []
    for sample in dataset.examples(_SHOWN):
        detections = detector(sample.visible, sample.infrared, tile=tile, warn_truncated=False)
        is_object = ~sample.ignore
        labels = drawing.Overlay(sample.boxes[is_object], sample.labels[is_object], dataset.names)
        pictures.append(
            drawing.side_by_side(
                sample.visible, sample.infrared, detections.overlay(), truth=labels
            )
        )
        titles.append(sample.name)
    write_image(path, drawing.sheet(pictures, titles=titles))
