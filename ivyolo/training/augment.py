"""The host's half of augmentation: it draws the random numbers and moves the boxes.

It works on whole batches in NumPy, so that a loader thread holds the GIL only briefly. The pixels
are only copied here; :mod:`ivyolo.training.render` moves them on the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivyolo.imaging.images import Size
from ivyolo.imaging.preparation import BLANK
from ivyolo.training.config import Recipe
from ivyolo.training.render import CAMERA_CHANNELS, RawBatch
from ivyolo.training.samples import TrainSample, TrainSamples
from ivyolo.training.targets import crop_targets, limit_targets

_LUMA = np.array([0.299, 0.587, 0.114])
_HUE_ROTATION = np.roll(np.eye(3), 1, 0) - np.roll(np.eye(3), -1, 0)
# Where a sample's corner touches the mosaic's centre, as a share of its size, in each quadrant.
_INNER_CORNERS = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_CAMERAS = np.array(["visible", "infrared", "neither"])
# The infrared image drifts most often, or the network would take all positions from it.
_DRIFT_PROBABILITIES = 0.15, 0.6, 0.25


class _Views(NamedTuple):
    """V ways of showing samples on the canvas."""

    samples: np.ndarray  # [V, 4]: the index of the sample in each quadrant
    has_boxes: np.ndarray  # [V, 4]: a plain image fills all four, and its boxes count once
    origins: np.ndarray  # [V, 4, 2]: each sample's top left corner, from the mosaic's centre
    centre: np.ndarray  # [V, 2]: the mosaic's centre on the canvas
    zoom: np.ndarray  # [V]
    mirror: np.ndarray  # [V]: -1 or 1
    angle: np.ndarray  # [V]

    def matrices(self) -> np.ndarray:
        """``[V, 2, 2]``: from the mosaic to the canvas, without the move to ``centre``."""
        cos, sin = self.zoom * np.cos(self.angle), self.zoom * np.sin(self.angle)
        return np.stack((cos * self.mirror, -sin, sin * self.mirror, cos), 1).reshape(-1, 2, 2)

    def warps(self) -> np.ndarray:
        """``[V, 2, 3]``: from the canvas to the mosaic."""
        inverse = self.matrices().transpose(0, 2, 1) / self.zoom[:, None, None] ** 2
        return np.concatenate((inverse, -inverse @ self.centre[..., None]), axis=2)


class _Targets(NamedTuple):
    """The boxes of several views, in the order of the views."""

    boxes: np.ndarray  # [N, 5]
    labels: np.ndarray  # [N]
    views: np.ndarray  # [N]: the view that shows each


@dataclass(frozen=True)
class Augmenter:
    """Turns samples into a :class:`RawBatch` of as many training images."""

    recipe: Recipe
    canvas: Size  # of the training images
    largest: Size  # of the samples; every batch's atlas has room for it, and so has one shape
    rotated: bool
    cameras: str = "both"
    pinned: bool = False  # the memory, for copies to a CUDA device that nothing waits for

    @classmethod
    def for_samples(
        cls, samples: TrainSamples, recipe: Recipe, device: torch.device
    ) -> "Augmenter":
        """One that suits these samples, and makes batches for ``device``."""
        return cls(
            recipe,
            canvas=samples.canvas,
            largest=samples.largest,
            rotated=samples.dataset.rotated,
            cameras=samples.dataset.cameras,
            pinned=device.type == "cuda",
        )

    def __call__(self, samples: Sequence[TrainSample], random: np.random.Generator) -> RawBatch:
        count, draws = len(samples), self.recipe.mosaic_draws
        views = self._draw_views(samples, random)
        targets = self._move_targets(samples, views, random)
        # Many a mosaic shows only sky and road, so several are drawn for each training image, and
        # the one with the most objects is used.
        scores = _object_scores(targets, count * draws).reshape(count, draws)
        chosen = np.arange(count) * draws + scores.argmax(1)
        boxes, labels = self._pad_targets(targets, chosen)

        dropout = self.recipe.visible_dropout, self.recipe.infrared_dropout
        if self.cameras != "both":
            dropout = 0.0, 0.0
        dropped = random.choice(_CAMERAS, count, p=(*dropout, 1 - sum(dropout)))
        quadrants = np.dstack((views.origins, views.samples))
        return RawBatch(
            atlas=self._atlas(samples, dropped, random),
            colours=self._tensor(self._colour_maps(dropped, random)),
            warps=self._tensor(views.warps()[chosen]),
            quadrants=self._tensor(quadrants[chosen]),
            boxes=self._tensor(boxes),
            labels=self._tensor(labels, np.int64),
        )

    def _tensor(self, array: np.ndarray, dtype: type = np.float32) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array, dtype))
        return tensor.pin_memory() if self.pinned else tensor

    def _draw_views(self, samples: Sequence[TrainSample], random: np.random.Generator) -> _Views:
        """``mosaic_draws`` views for each sample. Of a plain image's, only the first has boxes."""
        recipe, draws = self.recipe, self.recipe.mosaic_draws
        count = len(samples) * draws
        own_sample = np.arange(count)[:, None] // draws
        is_mosaic = (random.random(len(samples)) < recipe.mosaic).repeat(draws)[:, None]
        others = random.integers(len(samples), size=(count, 3))
        shuffled = random.permuted(np.hstack((own_sample, others)), axis=1)
        shown = np.where(is_mosaic, shuffled, own_sample)
        has_boxes = is_mosaic.repeat(4, axis=1)
        has_boxes[::draws, 0] = True

        sizes = np.array([sample.size for sample in samples])[shown]
        offset = random.uniform(-1, 1, (count, 2)) * np.where(is_mosaic, 0.5, recipe.shift)
        rotates = random.random(count) < recipe.rotation * self.rotated
        return _Views(
            samples=shown,
            has_boxes=has_boxes,
            origins=-sizes * np.where(is_mosaic[..., None], _INNER_CORNERS, 0.5),
            centre=np.array(self.canvas) * (0.5 + offset),
            zoom=recipe.zoom ** random.uniform(-1, 1, count),
            mirror=np.where(random.random(count) < recipe.flip, -1, 1),
            angle=random.uniform(-math.pi, math.pi, count) * rotates,
        )

    def _move_targets(
        self, samples: Sequence[TrainSample], views: _Views, random: np.random.Generator
    ) -> _Targets:
        limited = [limit_targets(s.boxes, s.labels, s.size, random) for s in samples]
        all_boxes = np.concatenate([boxes for boxes, _ in limited])
        all_labels = np.concatenate([labels for _, labels in limited])
        lengths = np.array([len(labels) for _, labels in limited])

        # One row for each box in each quadrant of each view.
        counts = (lengths[views.samples] * views.has_boxes).ravel()
        quadrant = np.arange(len(counts)).repeat(counts)
        first_rows = (lengths.cumsum() - lengths)[views.samples].ravel()
        rows = first_rows[quadrant] + _positions_in_runs(counts)
        view = quadrant // 4

        boxes = all_boxes[rows]
        centres = boxes[:, :2] + views.origins.reshape(-1, 2)[quadrant]
        boxes[:, :2] = np.einsum("nij,nj->ni", views.matrices()[view], centres) + views.centre[view]
        boxes[:, 2:4] *= views.zoom[view, None]
        boxes[:, 4] = boxes[:, 4] * views.mirror[view] + views.angle[view]
        boxes, labels, shows = crop_targets(boxes, all_labels[rows], self.canvas, self.rotated)
        return _Targets(boxes, labels, view[shows])

    def _pad_targets(self, targets: _Targets, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The boxes ``[B, M, 5]`` and labels ``[B, M]`` of the ``chosen`` views."""
        kept = np.isin(targets.views, chosen)
        images = targets.views[kept] // self.recipe.mosaic_draws
        counts = np.bincount(images, minlength=len(chosen))
        slots = max(1, int(counts.max()))
        boxes = np.zeros((len(chosen), slots, 5), np.float32)
        labels = np.zeros((len(chosen), slots), np.int64)
        positions = _positions_in_runs(counts)
        boxes[images, positions] = targets.boxes[kept]
        labels[images, positions] = targets.labels[kept]
        return boxes, labels

    def _colour_maps(self, dropped: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """``[B, C, C + 1]``. A dropped camera's channels map to the blank level."""
        changes = random.uniform(-1, 1, (5, len(dropped), 1, 1)) * self.recipe.colour
        hue, saturation, brightness, contrast, gain = changes
        to_grey = np.tile(_LUMA, (3, 1))
        chroma = (np.eye(3) - to_grey) @ (np.eye(3) + 0.05 * hue * _HUE_ROTATION)
        maps = np.zeros((len(dropped), 4, 5))
        maps[:, :3, :3] = 1.4**brightness * (to_grey + (1 + 0.6 * saturation) * chroma)
        # The infrared contrast pivots on the level 0.3, which is about that of the background.
        maps[:, 3:, 3:4] = 1.2**gain * 1.3**contrast
        maps[:, 3:, 4:] = 1.2**gain * (1 - 1.3**contrast) * 0.3
        for camera in ("visible", "infrared"):
            maps[dropped == camera, CAMERA_CHANNELS[camera]] = 0, 0, 0, 0, BLANK / 255
        used = CAMERA_CHANNELS[self.cameras]
        return np.concatenate((maps[:, used, used], maps[:, used, 4:]), axis=2)

    def _atlas(
        self, samples: Sequence[TrainSample], dropped: np.ndarray, random: np.random.Generator
    ) -> Tensor:
        """Where both cameras show, one may drift, while the boxes stay with the other."""
        width, height = self.largest
        shape = len(samples[0].pixels), len(samples), height + 2, width + 2
        atlas = torch.empty(shape, dtype=torch.uint8, pin_memory=self.pinned)
        cells = atlas.numpy().swapaxes(0, 1)

        reach = round(self.recipe.drift * max(self.canvas)) if self.cameras == "both" else 0
        shifts = random.integers(-reach, reach + 1, (len(samples), 2)).tolist()
        drifting = random.choice(_CAMERAS, len(samples), p=_DRIFT_PROBABILITIES)
        drifting[dropped != "neither"] = "neither"
        for cell, sample, camera, shift in zip(cells, samples, drifting, shifts, strict=True):
            cell.fill(BLANK)
            inside = cell[:, 1 : sample.size[1] + 1, 1 : sample.size[0] + 1]
            inside[...] = sample.pixels
            if camera != "neither" and any(shift):
                channels = CAMERA_CHANNELS[camera]
                _copy_shifted(sample.pixels[channels], inside[channels], *shift)
        return atlas


def _positions_in_runs(lengths: np.ndarray) -> np.ndarray:
    """For the lengths (2, 0, 3), the positions (0, 1, 0, 1, 2)."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def _object_scores(targets: _Targets, view_count: int) -> np.ndarray:
    """For each view, the sum over the classes of the root of their count, which favours variety."""
    is_object = targets.labels >= 0
    classes = targets.labels.max(initial=0) + 1
    cells = targets.views[is_object] * classes + targets.labels[is_object]
    counts = np.bincount(cells, minlength=view_count * classes)
    return np.sqrt(counts).reshape(view_count, classes).sum(1)


def _copy_shifted(source: np.ndarray, target: np.ndarray, dx: int, dy: int) -> None:
    _, height, width = source.shape
    rows, columns = max(0, height - abs(dy)), max(0, width - abs(dx))
    part = source[:, max(-dy, 0) :, max(-dx, 0) :][:, :rows, :columns]
    target[:, max(dy, 0) :, max(dx, 0) :][:, :rows, :columns] = part
