"""Augmentation. The host draws the random numbers and moves the boxes; the device moves the pixels.

A batch's pictures are stacked into one tall atlas, and each training image samples up to four of
them in a single warp that both cameras share. A mosaic costs no more decoding than a plain image.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.imaging.images import Size
from ivyolo.imaging.preparation import BLANK
from ivyolo.training.config import Recipe
from ivyolo.training.loader import TrainSample

_LUMA = np.array([0.299, 0.587, 0.114])
_CHANNELS = slice(0, 3), slice(3, 4), slice(0, 0)  # of the visible camera, the infrared, neither
_NEITHER = 2
_DRIFT_CHANCES = 0.15, 0.6, 0.25  # left alone, the network would take positions from the infrared
_LEAST_VISIBLE = 0.3  # of a box; what shows less becomes an ignore region


class Plan(NamedTuple):
    """A batch before its pixels are moved.

    An image's pixel p shows the point ``warp @ (p, 1)`` of a sheet. The sheet's quadrant there
    picks a tile, and the point less the tile's origin is a place in that tile's picture.
    """

    atlas: Tensor  # [4, B, h, w] uint8, each picture inside a blank border
    colours: Tensor  # [B, 4, 5]: each picture's affine map of its channels
    warps: Tensor  # [B, 2, 3]
    tiles: Tensor  # [B, 4, 3]: origin x, origin y, picture
    boxes: Tensor  # [B, M, 5], padded with empty boxes
    labels: Tensor  # [B, M], and -1 for an ignore region

    def pinned(self) -> "Plan":
        return Plan(*(tensor.pin_memory() for tensor in self))

    def to(self, device: torch.device) -> "Plan":
        return Plan(*(tensor.to(device, non_blocking=True) for tensor in self))


class _View(NamedTuple):
    warp: np.ndarray
    tiles: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def plan(
    pictures: Sequence[TrainSample],
    canvas: Size,
    recipe: Recipe,
    rotated: bool,
    random: np.random.Generator,
) -> Plan:
    views = []
    for index in range(len(pictures)):
        # Many a mosaic shows only sky and road, so several are drawn and the fullest is kept.
        mosaic = random.random() < recipe.mosaic
        drawn = (
            _view(pictures, index, mosaic, canvas, recipe, rotated, random)
            for _ in range(recipe.mosaic_draws if mosaic else 1)
        )
        views.append(max(drawn, key=lambda view: np.sqrt(np.bincount(view.labels + 1)[1:]).sum()))

    shape = len(views), max(1, *(len(view.labels) for view in views))
    boxes, labels = np.zeros((*shape, 5), np.float32), np.zeros(shape, np.int64)
    for index, view in enumerate(views):
        boxes[index, : len(view.boxes)], labels[index, : len(view.boxes)] = view.boxes, view.labels
    chances = recipe.visible_dropout, recipe.infrared_dropout
    lost = random.choice(3, len(pictures), p=(*chances, 1 - sum(chances))).tolist()
    colours = [_colour_map(recipe.colour, camera, random) for camera in lost]
    maps = colours, [view.warp for view in views], [view.tiles for view in views]
    atlas = _atlas(pictures, lost, round(recipe.drift * max(canvas)), random)
    return Plan(
        *map(torch.from_numpy, (atlas, *(np.array(m, np.float32) for m in maps), boxes, labels))
    )


def _view(
    pictures: Sequence[TrainSample],
    index: int,
    mosaic: bool,
    canvas: Size,
    recipe: Recipe,
    rotated: bool,
    random: np.random.Generator,
) -> _View:
    sources = np.full(4, index)
    if mosaic:
        sources[1:] = random.choice(len(pictures), 3, replace=len(pictures) < 3)
        random.shuffle(sources)
    sizes = np.array([pictures[source].pixels.shape[:0:-1] for source in sources])
    # A mosaic's tiles meet at the seam, and a plain picture is centred on it.
    origins = -sizes * (np.array([[1, 1], [0, 1], [1, 0], [0, 0]]) if mosaic else 0.5)
    seam = np.array(canvas) * (0.5 + random.uniform(-1, 1, 2) * (0.5 if mosaic else recipe.shift))
    zoom = recipe.zoom ** random.uniform(-1, 1)
    mirror = -1 if random.random() < recipe.flip else 1
    angle = (
        random.uniform(-math.pi, math.pi) if rotated and random.random() < recipe.rotation else 0
    )
    cos, sin = math.cos(angle), math.sin(angle)
    forward = zoom * np.array([[cos * mirror, -sin], [sin * mirror, cos]])
    backward = forward.T / zoom**2

    shown = [pictures[source] for source in sources[: 4 if mosaic else 1]]
    boxes = np.concatenate([picture.boxes for picture in shown], dtype=np.float64)
    boxes[:, :2] += origins[: len(shown)].repeat([len(p.boxes) for p in shown], axis=0)
    boxes[:, :2] = boxes[:, :2] @ forward.T + seam
    boxes[:, 2:4] *= zoom
    boxes[:, 4] = boxes[:, 4] * mirror + angle
    labels = np.concatenate([picture.labels for picture in shown])
    warp, tiles = np.column_stack((backward, -backward @ seam)), np.column_stack((origins, sources))
    return _View(warp, tiles, *_within(canvas, boxes, labels, rotated))


def _within(
    canvas: Size, boxes: np.ndarray, labels: np.ndarray, rotated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes that show. An upright one is cut at the edge; a rotated one keeps its shape."""
    cos, sin = np.abs(np.cos(boxes[:, 4:])), np.abs(np.sin(boxes[:, 4:]))
    reach = (boxes[:, 2:4] * cos + boxes[:, 3:1:-1] * sin) / 2
    low, high = (boxes[:, :2] - reach).clip(0, canvas), (boxes[:, :2] + reach).clip(0, canvas)
    visible = (high - low).prod(1) / (4 * reach.prod(1)).clip(1e-9)
    if not rotated:
        boxes[:, :2], boxes[:, 2:4] = (low + high) / 2, high - low
    return boxes[visible > 0], np.where(visible >= _LEAST_VISIBLE, labels, -1)[visible > 0]


def _colour_map(strength: float, lost: int, random: np.random.Generator) -> np.ndarray:
    hue, saturation, brightness, contrast, gain = random.uniform(-1, 1, 5) * strength
    matrix = np.zeros((4, 5))
    grey = np.tile(_LUMA, (3, 1))
    turn = np.eye(3) + 0.05 * hue * (np.roll(np.eye(3), 1, 0) - np.roll(np.eye(3), -1, 0))
    matrix[:3, :3] = 1.4**brightness * (grey + (1 + 0.6 * saturation) * (turn - grey @ turn))
    matrix[3, 3] = 1.3**contrast * 1.2**gain
    matrix[3, 4] = 1.2**gain * (1 - 1.3**contrast) * 0.3
    matrix[_CHANNELS[lost]] = 0, 0, 0, 0, BLANK / 255
    return matrix


def _atlas(
    pictures: Sequence[TrainSample], lost: Sequence[int], drift: int, random: np.random.Generator
) -> np.ndarray:
    height, width = np.max([picture.pixels.shape[1:] for picture in pictures], axis=0) + 2
    atlas = np.full((4, len(pictures), height, width), BLANK, np.uint8)
    for index, (pixels, _, _) in enumerate(pictures):
        _, h, w = pixels.shape
        cell = atlas[:, index, 1 : h + 1, 1 : w + 1]
        cell[...] = pixels
        # One camera may be out of line, while the boxes stay with the other.
        moved = _CHANNELS[random.choice(3, p=_DRIFT_CHANCES)]
        dx, dy = random.integers(-drift, drift + 1, 2).tolist()
        if lost[index] == _NEITHER and abs(dx) < w and abs(dy) < h:
            to = slice(max(dy, 0), h + min(dy, 0)), slice(max(dx, 0), w + min(dx, 0))
            source = slice(max(-dy, 0), h + min(-dy, 0)), slice(max(-dx, 0), w + min(-dx, 0))
            cell[moved, *to] = pixels[moved, *source]
    return atlas


def render(batch: Plan, canvas: Size) -> Tensor:
    """The images ``[B, 4, H, W]`` in 0..1, on the device that the plan is on."""
    _, count, height, width = batch.atlas.shape
    levels = batch.atlas.flatten(2).transpose(0, 1).float()
    coloured = torch.empty_like(levels)  # laid out like the atlas
    torch.baddbmm(batch.colours[..., 4:], batch.colours[..., :4] / 255, levels, out=coloured)
    atlas = coloured.clamp_(0, 1).transpose(0, 1).reshape(1, 4, count * height, width)

    xs, ys = (torch.arange(side, device=atlas.device) + 0.5 for side in canvas)
    warp, tiles = batch.warps[..., None, None], batch.tiles[..., None, None]
    u, v = (warp[:, :, 0] * xs + (warp[:, :, 1] * ys[:, None] + warp[:, :, 2])).unbind(1)
    right, below = (u >= 0)[:, None], (v >= 0)[:, None]
    upper, lower = (torch.where(right, tiles[:, row + 1], tiles[:, row]) for row in (0, 2))
    left, top, picture = torch.where(below, lower, upper).unbind(1)
    # Whatever lies outside a picture is sampled from its border.
    x = (u - left).add_(1).clamp_(0.5, width - 0.5)
    y = (v - top).add_(1).clamp_(0.5, height - 0.5).add_(picture, alpha=height)
    grid = torch.stack((x.mul_(2 / width), y.mul_(2 / (count * height))), dim=-1).sub_(1)
    return functional.grid_sample(atlas.expand(count, -1, -1, -1), grid, align_corners=False)
