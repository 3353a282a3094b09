"""What every source gives: a pair of frames."""

from dataclasses import dataclass

import numpy as np

from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.files import Size
from ivyolo.imaging.images import ImageLike, as_infrared, as_visible
from ivyolo.imaging.losses import Losses
from ivyolo.model.input_settings import ThermalLevels

CAMERA_NAMES = ("visible", "infrared")


@dataclass(frozen=True, eq=False)
class FramePair:
    """What the two cameras saw, as 8-bit images. An absent camera's is None."""

    name: str  # the images' name, or a frame's number
    visible: np.ndarray | None
    infrared: np.ndarray | None
    time: float | None = None  # in seconds; on the visible video's clock, or since a camera started
    rate: float | None = None  # of frames a second, where there is a time
    sizes: tuple[Size | None, ...] = (None, None)  # of each video or camera, even while absent
    paths: tuple[str | None, ...] = (None, None)  # of each image that is a file of its own

    @property
    def cameras(self) -> list[str]:
        """The names of the cameras that are present."""
        return [camera for camera in CAMERA_NAMES if getattr(self, camera) is not None]


class Converter:
    """Brings the frames of a source to 8 bits, and counts those that it cannot."""

    def __init__(self, levels: ThermalLevels | None, losses: Losses) -> None:
        self.losses = losses
        self._levels = levels
        self._working_cameras: set[str] = set()

    def __call__(self, camera: str, image: ImageLike, name: str | None = None) -> np.ndarray | None:
        """The image, or None if it is unusable. ``name`` is for an image that is not a file.

        If a camera's first image is of a form that cannot be used, so will the others be, and that
        is an error.
        """
        try:
            pixels = as_visible(image) if camera == "visible" else as_infrared(image, self._levels)
        except InputError as error:
            message = str(error) if name is None else f"{name}: {error}"
            if camera not in self._working_cameras and not isinstance(error, BrokenImageError):
                raise InputError(message) from None
            self.losses.add("unreadable images", message)
            return None
        self._working_cameras.add(camera)
        return pixels
