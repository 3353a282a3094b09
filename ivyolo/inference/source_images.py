"""The images that a result came from, remembered for drawing without being kept in memory."""

import os
import weakref
from typing import Any

import numpy as np

from ivyolo.errors import InputError
from ivyolo.imaging.images import ImageLike, as_infrared, as_visible
from ivyolo.model.input_settings import ThermalLevels


class SourceImages:
    """Holds paths and encoded bytes as they are, and decoded images by weak reference."""

    def __init__(
        self,
        visible: ImageLike | None = None,
        infrared: ImageLike | None = None,
        levels: ThermalLevels | None = None,
    ) -> None:
        self._references = _refer_to(visible), _refer_to(infrared)
        self._levels = levels
        self._infrared_only = False

    def __getstate__(self) -> dict[str, Any]:
        """A weak reference cannot be pickled, so a copy has no images."""
        return vars(self) | {"_references": (None, None)}

    def infrared_only(self) -> "SourceImages":
        """The same images, of which ``read`` gives the infrared one alone."""
        images = SourceImages(levels=self._levels)
        images._references = self._references
        images._infrared_only = True
        return images

    def read(
        self, visible: ImageLike | None = None, infrared: ImageLike | None = None
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The given images, or else the remembered ones, as 8-bit RGB and grey."""
        if visible is None and infrared is None:
            visible, infrared = (
                reference() if isinstance(reference, weakref.ref) else reference
                for reference in self._references
            )
        if infrared is None and (visible is None or self._infrared_only):
            raise InputError("the images are no longer in memory; call plot(visible, infrared)")
        rgb = None if visible is None or self._infrared_only else as_visible(visible)
        return rgb, None if infrared is None else as_infrared(infrared, self._levels)


def _refer_to(image: Any) -> Any:
    if image is None or isinstance(image, str | os.PathLike | bytes | bytearray):
        return image
    try:
        return weakref.ref(image)
    except TypeError:
        return None
