"""The images of the data set that ``predict`` saves, for a labelling tool or for training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ivyolo._support.files import MEGABYTE, read_bytes, write_output
from ivyolo.data.formats.results.writing import IMAGES, INFRARED_IMAGES, flat_name
from ivyolo.imaging.files import encode_image
from ivyolo.imaging.frames import FramePair
from ivyolo.imaging.images import size_of
from ivyolo.imaging.registration import Registration
from ivyolo.inference.detections import Detections
from ivyolo.model.input_settings import InputSettings

# What labelling tools open.
_COPIED_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"})


@dataclass(frozen=True)
class DatasetImages:
    """Puts the main camera's images in ``images/``, and their partners in ``images_ir/``."""

    folder: Path
    main_camera: str
    inputs: InputSettings
    enabled: bool  # if not, the labels are for the user's own images

    def save(self, pair: FramePair, detections: Detections) -> tuple[str | None, Detections]:
        """Returns the main image's file name, if the frame has that image, and the boxes in it.

        Under a homography the pair is saved as the network saw it, in the infrared image's frame.
        It then trains with no further setting.
        """
        visible, infrared = pair.visible, pair.infrared
        visible_path, infrared_path = pair.paths
        copy_visible = copy_infrared = visible_path != infrared_path  # else one file holds both
        homography = self.inputs.homography
        if self.enabled and homography is not None and visible is not None and infrared is not None:
            registration = Registration.between(
                size_of(visible), size_of(infrared), homography, pair.name
            )
            visible, _ = registration.align(visible, None)
            detections, copy_visible = detections.in_infrared, False

        file_names = {}
        if visible is not None:
            file_names["visible"] = self._save(IMAGES, pair, visible, visible_path, copy_visible)
        if infrared is not None:
            place = IMAGES if self.main_camera == "infrared" else INFRARED_IMAGES
            as_recorded = 255 - infrared if self.inputs.thermal.black_hot else infrared
            file_names["infrared"] = self._save(
                place, pair, as_recorded, infrared_path, copy_infrared
            )
        return file_names.get(self.main_camera), detections

    def _save(
        self, place: str, pair: FramePair, image: np.ndarray, source: str | None, copy: bool
    ) -> str:
        """Copy the file where that serves. Else a photograph becomes PNG, and a video's JPEG."""
        original = Path(source).suffix if source else ".jpg"
        if not self.enabled:
            return pair.name + original
        if source and copy and original.lower() in _COPIED_SUFFIXES:
            suffix, content = original, read_bytes(source, 1024 * MEGABYTE)
        else:
            suffix = ".png" if pair.time is None else ".jpg"
            content = encode_image(image, suffix)
        name = flat_name(pair.name) + suffix
        write_output(self.folder / place / name, content)
        return name
