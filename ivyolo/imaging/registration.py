"""Bringing two cameras' images into one frame.

Without a homography the frame is the visible image's, and the infrared one is resized to it. With
one, which maps visible pixels to infrared pixels, the frame is the infrared image's. Coordinates
are continuous: the first pixel spans 0 to 1.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from ivyolo._support.files import AnyPath, read_text
from ivyolo.errors import InputError
from ivyolo.imaging.images import Size, size_of
from ivyolo.imaging.points import read_points

_ASPECT_TOLERANCE = 0.01
_TO_PIXEL_INDEX = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])


def scaling(source: Size, target: Size) -> np.ndarray:
    return np.diag([target[0] / source[0], target[1] / source[1], 1.0])


@dataclass(frozen=True)
class Registration:
    """The common frame's size, and the maps into it from each camera."""

    size: Size
    from_visible: np.ndarray
    from_infrared: np.ndarray

    @classmethod
    def between(
        cls, visible: Size, infrared: Size, homography: np.ndarray | None, subject: object
    ) -> "Registration":
        if homography is not None:
            return cls(infrared, homography, np.eye(3))
        if abs(visible[0] * infrared[1] / (visible[1] * infrared[0]) - 1) > _ASPECT_TOLERANCE:
            raise InputError(
                f"{subject}: the visible image is {visible[0]}x{visible[1]} and the infrared one"
                f" {infrared[0]}x{infrared[1]}, so the cameras do not see the same view. Fit a"
                " homography with `ivyolo register`, and give it in a YAML file or as --homography"
            )
        return cls(visible, np.eye(3), scaling(infrared, visible))

    @property
    def is_identity(self) -> bool:
        return np.array_equal(self.from_visible, self.from_infrared)

    def align(self, visible: np.ndarray, infrared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if size_of(infrared) != self.size:
            shrinks = infrared.shape[1] > self.size[0]
            method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
            infrared = cv2.resize(infrared, self.size, interpolation=method)
        if size_of(visible) != self.size or not np.array_equal(self.from_visible, np.eye(3)):
            visible = _warp(visible, self.from_visible, self.size)
        return visible, infrared


def _warp(image: np.ndarray, matrix: np.ndarray, size: Size) -> np.ndarray:
    # A warp samples without averaging, so shrink first by what it would shrink the middle.
    depth = matrix[2] @ (image.shape[1] / 2, image.shape[0] / 2, 1)
    shrink = abs(np.linalg.det(matrix) / depth**3) ** 0.5 if depth else 1
    if shrink < 0.7:
        width, height = (max(1, round(side * shrink)) for side in size_of(image))
        matrix = matrix @ scaling((width, height), size_of(image))
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    matrix = _TO_PIXEL_INDEX @ matrix @ np.linalg.inv(_TO_PIXEL_INDEX)
    return cv2.warpPerspective(image, matrix, size)


def as_homography(value: Any, subject: object = "homography") -> np.ndarray | None:
    """From a 3 x 3 matrix, nine numbers as a list or text, or a file from ``ivyolo register``."""
    if value is None:
        return None
    try:
        if isinstance(value, Path) or (isinstance(value, str) and Path(value).is_file()):
            subject, value = value, yaml.safe_load(read_text(value))
            value = value.get("homography") if isinstance(value, dict) else value
        if isinstance(value, str):
            value = value.translate(str.maketrans(",;[]", "    ")).split()
        matrix = np.array(value, dtype=np.float64).reshape(3, 3)
    except (ValueError, TypeError, OSError, yaml.YAMLError):
        raise InputError(
            f"{subject}: a homography is nine numbers, or a file that holds them"
        ) from None
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < 3:
        raise InputError(f"{subject}: the homography cannot be inverted")
    return matrix


def fit_homography(path: AnyPath) -> tuple[np.ndarray, np.ndarray]:
    """Fit to a file of matching points, a row each: visible x and y, then infrared x and y.

    Returns the homography and each point's error in infrared pixels.
    """
    points = read_points(path)
    if len(points) < 4:
        raise InputError(f"{path}: {len(points)} matching points, but a homography needs 4 or more")
    spreads = np.linalg.svd((points - points.mean(0)).transpose(1, 0, 2), compute_uv=False)
    matrix = cv2.findHomography(points[:, 0], points[:, 1])[0]
    flat = (spreads[:, 1] <= 1e-3 * spreads[:, 0]).any()
    if flat or matrix is None or not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < 3:
        raise InputError(f"{path}: the points lie on a line; choose some near each corner")
    mapped = cv2.perspectiveTransform(points[:, :1].copy(), matrix)[:, 0]
    return matrix, np.linalg.norm(mapped - points[:, 1], axis=1)
