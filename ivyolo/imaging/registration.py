"""Bringing two cameras' images into one frame.

Without a homography the frame is the visible image's, and the infrared one is resized to it. With
one, which maps visible pixels to infrared pixels, the frame is the infrared image's. Coordinates
are continuous: the first pixel spans 0 to 1.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import cv2
import numpy as np
import yaml

from ivyolo._support.files import AnyPath, read_text
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.images import Size, size_of
from ivyolo.model.input_settings import Homography

_Image = TypeVar("_Image", bound=np.ndarray | None)
_Other = TypeVar("_Other", bound=np.ndarray | None)

ASPECT_TOLERANCE = 0.01
_IDENTITY = np.eye(3)
_TO_PIXEL_INDEX = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])


class WrongSizeError(BrokenImageError):
    """A pair is not of the sizes that the homography is for."""


def scaling(source: Size, target: Size) -> np.ndarray:
    """The 3 x 3 matrix that takes an image of size ``source`` to size ``target``."""
    return np.diag([target[0] / source[0], target[1] / source[1], 1.0])


@dataclass(frozen=True)
class Registration:
    """The common frame's size, and the maps into it from each camera."""

    size: Size
    from_visible: np.ndarray
    from_infrared: np.ndarray

    @classmethod
    def between(
        cls, visible: Size, infrared: Size, homography: Homography | None, subject: object
    ) -> "Registration":
        """For images of these sizes. ``subject`` names the pair in any error."""
        if homography is not None:
            _check_sizes(homography, visible, infrared, subject)
            return cls(infrared, np.asarray(homography), _IDENTITY)
        if abs(visible[0] * infrared[1] / (visible[1] * infrared[0]) - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"{subject}: the visible image is {visible[0]}x{visible[1]} and the infrared one"
                f" {infrared[0]}x{infrared[1]}, so the cameras do not see the same view. Fit a"
                " homography with `ivyolo register`, and give it in a YAML file or as --homography"
            )
        from_infrared = _IDENTITY if infrared == visible else scaling(infrared, visible)
        return cls(visible, _IDENTITY, from_infrared)

    @property
    def is_identity(self) -> bool:
        """Whether the two images have the same pixels already."""
        return self.from_visible is self.from_infrared or np.array_equal(
            self.from_visible, self.from_infrared
        )

    def align(self, visible: _Image, infrared: _Other) -> tuple[_Image, _Other]:
        """Both images in the common frame. An absent one stays None."""
        if infrared is not None and size_of(infrared) != self.size:
            shrinks = infrared.shape[1] > self.size[0]
            method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
            infrared = cv2.resize(infrared, self.size, interpolation=method)  # type: ignore[assignment]
        if visible is not None and (
            size_of(visible) != self.size or self.from_visible is not _IDENTITY
        ):
            visible = warp(visible, self.from_visible, self.size)  # type: ignore[assignment]
        return visible, infrared


def prefilter_size(matrix: np.ndarray, size: Size) -> Size:
    """The size to average an image down to before warping it, since a warp only samples.

    It is the scale that ``matrix`` has at the image's centre, or ``size`` if that is above 0.7.
    """
    depth = matrix[2] @ (size[0] / 2, size[1] / 2, 1)
    scale = abs(np.linalg.det(matrix) / depth**3) ** 0.5 if depth else 1
    if scale >= 0.7:
        return size
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def warp(image: np.ndarray, matrix: np.ndarray, size: Size) -> np.ndarray:
    """The image through a 3 x 3 ``matrix`` into a frame of ``size``, black where it has nothing."""
    smaller = prefilter_size(matrix, size_of(image))
    if smaller != size_of(image):
        matrix = matrix @ scaling(smaller, size_of(image))
        image = cv2.resize(image, smaller, interpolation=cv2.INTER_AREA)
    matrix = _TO_PIXEL_INDEX @ matrix @ np.linalg.inv(_TO_PIXEL_INDEX)
    return cv2.warpPerspective(image, matrix, size)


def as_homography(value: Any, subject: object = "homography") -> Homography | None:
    """From a file that ``ivyolo register`` wrote, a 3 x 3 matrix, nine numbers as a list or as
    text, or the mapping of ``Homography.to_json``. ``subject`` opens any message."""
    if value is None or isinstance(value, Homography):
        return value
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value)):  # noqa: PTH113 (nine numbers may be too long for a Path)
        subject, value = value, _read_homography(value)
    try:
        if isinstance(value, Mapping):
            return Homography.from_json(value)
        return Homography(_numbers_in(value))
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def _read_homography(path: AnyPath) -> Any:
    text = read_text(path)
    try:
        content = yaml.safe_load(text)
    except yaml.YAMLError:
        return text  # rows of numbers with tabs or brackets are not YAML
    if not isinstance(content, dict) or "homography" not in content:
        return content
    if isinstance(content["homography"], dict):  # as a data set's YAML file holds it
        return content["homography"]
    matrix = content["homography"]
    sizes = {key: content[key] for key in ("visible_size", "infrared_size") if key in content}
    return {"matrix": _numbers_in(matrix), **sizes}


def _numbers_in(value: Any) -> Any:
    if isinstance(value, str):
        return value.translate(str.maketrans(",;[]", "    ")).split()
    return value


def homography_as_yaml(homography: Homography) -> str:
    """The text of a file that ``as_homography`` reads."""
    values = homography.to_json()
    values = {"homography": values.pop("matrix"), **values}
    return yaml.safe_dump(values, default_flow_style=None, sort_keys=False)


def with_sizes(homography: Homography, sizes: Iterable[tuple[Size, Size]]) -> Homography:
    """Tie a homography that states no sizes to one of a data set's (visible, infrared) sizes.

    Of the sizes that it can serve it takes the commonest, and among equals the one whose two
    views it centres best on each other.
    """
    counts = Counter(pair for pair in sizes if homography.fits(*pair))
    matrix = np.asarray(homography)
    candidates = [pair for pair in counts if not _misses_view(matrix, *pair)]
    if not candidates:
        return homography
    best = min(candidates, key=lambda pair: (-counts[pair], _centre_offset(matrix, *pair)))
    return replace(homography, visible_size=best[0], infrared_size=best[1])


def _check_sizes(homography: Homography, visible: Size, infrared: Size, subject: object) -> None:
    sizes = f"the visible image is {_as_text(visible)} and the infrared one {_as_text(infrared)}"
    if not homography.fits(visible, infrared):
        raise WrongSizeError(
            f"{subject}: {sizes}, but the homography is for"
            f" {_as_text(homography.visible_size or visible)} and"
            f" {_as_text(homography.infrared_size or infrared)}"
        )
    if homography.visible_size is None and _misses_view(np.asarray(homography), visible, infrared):
        raise WrongSizeError(
            f"{subject}: {sizes}, and the homography leaves much of the infrared view empty, so it"
            " seems to be for other sizes. If it is right, state its visible_size in its file"
        )


def _as_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _project(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points.reshape(-1, 1, 2).astype(np.float64), matrix)[:, 0]


def _centre_offset(matrix: np.ndarray, visible: Size, infrared: Size) -> float:
    """How far the visible centre lands from the infrared one, as a share of the infrared sides."""
    centre = _project(np.divide(visible, 2), matrix)[0]
    return float(np.abs(centre / infrared - 0.5).max())


def _misses_view(matrix: np.ndarray, visible: Size, infrared: Size) -> bool:
    """Whether the visible image lands off centre and leaves a third of the infrared view empty."""
    if _centre_offset(matrix, visible, infrared) < 0.15:
        return False
    grid = (np.mgrid[:16, :16].reshape(2, -1).T + 0.5) / 16 * infrared
    in_visible = _project(grid, np.linalg.inv(matrix))
    covered = ((in_visible >= 0) & (in_visible <= visible)).all(axis=1)
    return bool(covered.mean() < 2 / 3)
