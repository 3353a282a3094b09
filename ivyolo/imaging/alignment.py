"""Finding the homography between two cameras from unlabelled pairs.

Brightness does not carry over between a visible and an infrared image, and an edge may even change
its sign, but its direction stays. So each image becomes a field of gradients with their angles
doubled, and the fields are correlated, summed over the pairs. A search over zoom, rotation and
shift on small copies gives a few candidates, and the best is refined on ever larger ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.imaging.images import Size, size_of
from ivyolo.imaging.preparation import fitted
from ivyolo.imaging.registration import scaling, warp
from ivyolo.model.input_settings import Homography

SURE_ABOVE = 10.0  # of Alignment.strength
_WIDEST_ZOOM = 3.5  # by which one camera's view may be wider than the other's
_ZOOM_STEP = 1.05
_ROTATIONS = np.radians([-6, -3, 0, 3, 6])
_CANDIDATES = 4

# The long side of the narrower view, in pixels, at each stage.
_SEARCH_SIDE = 72
_CHOICE_SIDE = 96
_FINAL_SIDES = (160, 256, 448)

# Parallax shifts each pair differently, and a fit that follows it is worse for other scenes. So
# finer detail, and more freedom than a similarity has, must each strengthen the match by this much.
_GAIN_FOR_DETAIL = 1.3
_GAIN_FOR_FREEDOM = 1.2

_REACH = 3  # pixels by which one step of refinement can move any part of the image
_CELLS_A_SIDE = 12
_DAMPING = 0.001  # keeps still whatever the images do not decide


@dataclass(frozen=True)
class Alignment:
    """A fitted homography, and how far to trust it."""

    homography: Homography
    strength: float  # the match, in standard deviations of the matches at wrong shifts

    @property
    def is_sure(self) -> bool:
        """Whether the match is well above what unrelated images reach."""
        return self.strength > SURE_ABOVE


class _Guess(NamedTuple):
    """Two cameras' grey images, and a map from the wider view's pixels to the narrower one's."""

    wide: Sequence[np.ndarray]
    narrow: Sequence[np.ndarray]
    matrix: np.ndarray
    score: float
    is_similarity: bool = True  # only shift, zoom and rotation


def align_cameras(visible: Sequence[np.ndarray], infrared: Sequence[np.ndarray]) -> Alignment:
    """Fit one homography to pairs of 8-bit images. Each camera's images have one size."""
    # The square root lifts the detail in the dark parts of night frames.
    lift = np.sqrt(np.arange(256) * 255).round().astype(np.uint8)
    greys = [cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), lift) for image in visible]
    greys = _shrunk(greys, round(_FINAL_SIDES[-1] * _WIDEST_ZOOM))
    thermals = _shrunk(infrared, round(_FINAL_SIDES[-1] * _WIDEST_ZOOM))

    guesses = _distinct(_search(greys, thermals) + _search(thermals, greys))
    best = max((_refine(guess, _CHOICE_SIDE) for guess in guesses), key=lambda guess: guess.score)
    for side in _FINAL_SIDES:
        finer = _refine(best, side)
        if finer.is_similarity:
            free = _refine(finer._replace(is_similarity=False), side)
            finer = free if free.score > _GAIN_FOR_FREEDOM * finer.score else finer
        if side > _FINAL_SIDES[0] and finer.score < _GAIN_FOR_DETAIL * best.score:
            break
        best = finer

    sizes = size_of(visible[0]), size_of(infrared[0])
    matrix = best.matrix if best.wide is greys else np.linalg.inv(best.matrix)
    matrix = scaling(size_of(thermals[0]), sizes[1]) @ matrix @ scaling(sizes[0], size_of(greys[0]))
    return Alignment(Homography((matrix / matrix[2, 2]).tolist(), sizes[0], sizes[1]), best.score)


def _shrunk(images: Sequence[np.ndarray], side: int) -> list[np.ndarray]:
    size = fitted(size_of(images[0]), min(side, max(images[0].shape)))
    return [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images]


def _frame(size: Size, side: float) -> tuple[np.ndarray, Size]:
    """The matrix that gives an image this long side, exactly in proportion, and its size then."""
    scale = side / max(size)
    return np.diag([scale, scale, 1]), (math.ceil(size[0] * scale), math.ceil(size[1] * scale))


def _edge_field(images: Sequence[np.ndarray], matrix: np.ndarray, size: Size) -> Tensor:
    """Complex ``[N, H, W]`` of the warped images: twice each edge's angle, and a length below 1."""
    inside = warp(np.full_like(images[0], 255), matrix, size) == 255
    mask = cv2.erode(inside.view(np.uint8), np.ones((3, 3)), borderValue=(0,)).astype(np.float32)
    fields = np.empty((len(images), size[1], size[0]), np.complex64)
    for field, image in zip(fields, images, strict=True):
        warped = warp(image, matrix, size)
        dx, dy = (cv2.Scharr(warped, cv2.CV_32F, x, 1 - x) * mask for x in (1, 0))
        energy = dx * dx + dy * dy
        typical = np.sqrt(energy).sum() / (mask.sum() + 1) + 1
        weight = 1 / (energy + typical**2)  # so that faint edges count nearly as strong ones do
        # Whole regions of one direction, such as a road, would match wherever they lay.
        real, imaginary = (
            (part - cv2.blur(part, (9, 9))) * mask
            for part in ((dx * dx - dy * dy) * weight, 2 * dx * dy * weight)
        )
        field.real, field.imag = real, imaginary
    return torch.from_numpy(fields)


def _search(wide: Sequence[np.ndarray], narrow: Sequence[np.ndarray]) -> list[_Guess]:
    """The best shift and rotation at each zoom, supposing that ``narrow`` has the narrower view."""
    wide_size, narrow_size = size_of(wide[0]), size_of(narrow[0])
    to_frame, (width, height) = _frame(narrow_size, _SEARCH_SIDE)
    small_wide = _shrunk(wide, round(1.5 * _SEARCH_SIDE * _WIDEST_ZOOM))
    to_templates = [_rotation(angle, (width, height)) @ to_frame for angle in _ROTATIONS]
    templates = torch.stack([_edge_field(narrow, to, (width, height)) for to in to_templates])

    guesses, shape, spectra = [], None, templates
    for step in range(math.ceil(math.log(_WIDEST_ZOOM, _ZOOM_STEP)) + 1):
        to_scaled, size = _frame(wide_size, _ZOOM_STEP**step * _SEARCH_SIDE)
        field = _edge_field(
            small_wide, to_scaled @ scaling(size_of(small_wide[0]), wide_size), size
        )

        # Half of the template may hang over an edge. The padding is shared by several zooms.
        padded = tuple(
            -(-(a + b // 2) // 32) * 32 for a, b in ((size[1], height), (size[0], width))
        )
        if padded != shape:
            shape, spectra = padded, torch.fft.fft2(templates, padded).conj().resolve_conj()
        spectrum = torch.fft.fft2(field, shape)
        products = torch.stack([(rotated * spectrum).sum(0) for rotated in spectra])
        scores = torch.fft.ifft2(products).real / (field.abs().square().mean().sqrt() + 1e-9)

        rotation, y, x = map(int, np.unravel_index(int(scores.argmax()), scores.shape))
        x -= shape[1] * (x > (size[0] + shape[1] - width) / 2)
        y -= shape[0] * (y > (size[1] + shape[0] - height) / 2)
        shift = np.array([[1, 0, -x], [0, 1, -y], [0, 0, 1]])
        matrix = np.linalg.inv(to_templates[rotation]) @ shift @ to_scaled
        score = float(scores.max() / (templates[rotation].abs().square().sum().sqrt() + 1e-9))
        guesses.append(_Guess(wide, narrow, matrix, score))
    return guesses


def _rotation(angle: float, size: Size) -> np.ndarray:
    about_centre = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), math.degrees(angle), 1)
    return np.vstack([about_centre, [0, 0, 1]])


def _distinct(guesses: Sequence[_Guess]) -> list[_Guess]:
    """The best few, without those that are a better one at the next zoom."""
    kept: list[_Guess] = []
    for guess in sorted(guesses, key=lambda guess: -guess.score):
        if len(kept) < _CANDIDATES and not any(_are_alike(guess, other) for other in kept):
            kept.append(guess)
    return kept


def _are_alike(a: _Guess, b: _Guess) -> bool:
    width, height = size_of(a.narrow[0])
    back = np.linalg.inv(b.matrix) if a.wide is b.wide else b.matrix
    corners = np.array([[0, width], [0, height], [1, 1]])
    return bool(np.abs(a.matrix @ back @ corners - corners).max() < 0.08 * max(width, height))


def _refine(guess: _Guess, side: int) -> _Guess:
    """Improve a guess on images of this size. Its score becomes the strength of the match."""
    to_frame, size = _frame(size_of(guess.narrow[0]), side)
    fixed = _edge_field(guess.narrow, to_frame, size)
    matrix = to_frame @ guess.matrix
    for _ in range(2):
        moving = _edge_field(guess.wide, matrix, size)
        matrix = _correction(fixed, moving, guess.is_similarity) @ matrix
    score = _strength(fixed, _edge_field(guess.wide, matrix, size))
    return guess._replace(matrix=np.linalg.inv(to_frame) @ matrix, score=score)


def _strength(fixed: Tensor, moving: Tensor) -> float:
    spectrum = (torch.fft.fft2(fixed) * torch.fft.fft2(moving).conj()).sum(0)
    matches = torch.fft.ifft2(spectrum).real
    return float(matches[0, 0] / (matches.std() + 1e-9))


def _correction(fixed: Tensor, moving: Tensor, is_similarity: bool) -> np.ndarray:
    """The small homography that takes ``moving`` best onto ``fixed``.

    Each cell of a grid has its match at every nearby shift tabulated. The homography is then the
    one whose shifts at the cells' centres give the highest sum, so a cell with only one straight
    edge pulls across that edge alone.
    """
    height, width = fixed.shape[1:]
    tables = _matches_by_cell(fixed, moving)
    tables = tables / (tables.abs().amax((1, 2, 3)).sum() + 1e-9)

    # Coordinates run from -1 to 1 along the longer side, so each parameter is in pixels there.
    half = max(width, height) / 2
    centres = (torch.arange(_CELLS_A_SIDE) + 0.5) / _CELLS_A_SIDE - 0.5
    y, x = torch.cartesian_prod(centres * height / half, centres * width / half).T
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    # Shift in x and y, zoom, rotation; then stretch, shear, and perspective in x and y.
    moves_x = torch.stack([one, zero, x, -y, x, y, -x * x, -x * y], dim=1)
    moves_y = torch.stack([zero, one, y, x, -y, x, -x * y, -y * y], dim=1)
    moves = torch.stack([moves_x, moves_y], dim=2)
    parameters = torch.zeros(8)
    free = 4 if is_similarity else 8
    parameters[:free] = _climb(tables, moves[:, :free])

    dx, dy, zoom, angle, stretch, shear, tilt_x, tilt_y = (parameters / half).tolist()
    change = np.array(
        [
            [1 + zoom + stretch, shear - angle, dx],
            [shear + angle, 1 + zoom - stretch, dy],
            [tilt_x, tilt_y, 1],
        ]
    )
    to_pixels = np.array([[half, 0, width / 2], [0, half, height / 2], [0, 0, 1]])
    return to_pixels @ change @ np.linalg.inv(to_pixels)


def _climb(tables: Tensor, moves: Tensor) -> Tensor:
    """The parameters with the highest total match, by pattern search.

    ``moves`` is ``[cells, parameters, 2]``: how far one unit of a parameter shifts each cell.
    """
    count = moves.shape[1]
    directions = torch.cat([torch.zeros(1, count), torch.eye(count), -torch.eye(count)])
    parameters, step = torch.zeros(count), 0.5
    while step > 0.02:
        trials = parameters + step * directions
        shifts = (trials @ moves)[:, None] / _REACH
        matches = functional.grid_sample(tables, shifts, "bicubic", "border", align_corners=True)
        totals = matches.sum(0).flatten() - _DAMPING * trials.square().sum(1)
        best = int(totals.argmax())
        if totals[best] > totals[0] + 1e-6:
            parameters = trials[best]
        else:
            step /= 2
    return parameters


def _matches_by_cell(fixed: Tensor, moving: Tensor) -> Tensor:
    """``[cells, 1, dy, dx]``: how well each cell matches once ``moving`` is shifted by so much."""
    height, width = fixed.shape[1:]
    fixed, moving = (torch.cat([field.real, field.imag]) for field in (fixed, moving))
    around = functional.pad(fixed, [_REACH] * 4)
    span = 2 * _REACH + 1
    matches = [
        (around[:, dy : dy + height, dx : dx + width] * moving).sum(0)
        for dy in range(span)
        for dx in range(span)
    ]
    by_cell = functional.adaptive_avg_pool2d(torch.stack(matches), _CELLS_A_SIDE)
    return by_cell.flatten(1).T.reshape(-1, 1, span, span)
