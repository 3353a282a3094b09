"""Images in any form, as 8-bit RGB (visible) or 8-bit grey (infrared)."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from ivyolo._support.files import AnyPath, write_bytes
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging import palettes, thermal
from ivyolo.imaging.files import MOST_PIXELS, TOO_LARGE, Size, encode_image, read_image
from ivyolo.imaging.losses import warn_once
from ivyolo.model.input_settings import ThermalLevels

ImageLike = AnyPath | bytes | Image.Image | np.ndarray | Tensor

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm"})
_DEFAULT_LEVELS = ThermalLevels()


def size_of(image: np.ndarray) -> Size:
    """Width and height."""
    return image.shape[1], image.shape[0]


def write_image(path: Path, image: np.ndarray) -> None:
    """Write an 8-bit RGB or grey image, in the format of the suffix."""
    write_bytes(path, encode_image(image, path.suffix))


def as_visible(image: ImageLike) -> np.ndarray:
    """8-bit RGB ``[H, W, 3]``.

    Floats are 0..1 or 0..255. Wider integers are scaled from the 8, 10, 12, 14 or 16 bits that
    their values need. Normalised values are refused.
    """
    array = _as_array("visible", image)
    if array.ndim == 3 and array.shape[2] != 3:
        array = array[..., 0] if array.shape[2] == 2 else array[..., :3]
    array = np.ascontiguousarray(_to_8_bits(array, _subject("visible", image)))
    return cv2.cvtColor(array, cv2.COLOR_GRAY2RGB) if array.ndim == 2 else array


def as_infrared(image: ImageLike, levels: ThermalLevels | None = None) -> np.ndarray:
    """8-bit grey ``[H, W]``, in which hot is bright.

    8-bit grey stays as it is, even when divided by 255. Raw values and false colour are mapped as
    ``levels`` says. Of an image with four channels, the fourth is used unless it is transparency.
    """
    levels = levels or _DEFAULT_LEVELS
    array = _infrared_channels(_as_array("infrared", image))
    if array.dtype.kind == "f" and levels.range is None:
        array = _undo_division_by_255(array)
    if array.ndim == 3 and array.dtype != np.uint8 and _is_grey(array):
        array = array[..., 0]

    if array.ndim == 3:
        subject = _subject("infrared", image)
        colours = np.ascontiguousarray(_to_8_bits(array, subject))
        grey = palettes.to_grey(colours, levels.palette, subject)
    elif array.dtype == np.uint8:
        grey = np.ascontiguousarray(array)
    else:
        grey = thermal.to_levels(array, levels.range)
    return 255 - grey if levels.black_hot else grey


def _subject(camera: str, image: ImageLike) -> str:
    return str(image) if isinstance(image, str | os.PathLike) else camera


def _as_array(camera: str, image: ImageLike) -> np.ndarray:
    """Height x width, or height x width x 2, 3 or 4 channels."""
    if isinstance(image, bytearray | memoryview):
        image = bytes(image)
    if isinstance(image, str | os.PathLike | bytes):
        image = read_image(image)
    elif isinstance(image, Image.Image):
        image = _from_pillow(camera, image)
    elif isinstance(image, Tensor):
        image = _from_tensor(image)
    elif isinstance(image, np.ma.MaskedArray) and image.dtype != np.uint8:
        image = np.ma.filled(image.astype(np.float32), np.nan)
    array = np.asarray(image)
    if array.dtype.kind not in "uif":
        raise InputError(
            f"{camera} must be a path, the bytes of an image file, a PIL image, or an array or"
            " tensor of numbers"
        )
    if array.size == 0 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise InputError(
            f"{camera} has shape {list(array.shape)}, but must be height x width (x RGB);"
            " pass several images as a list"
        )
    if array.shape[0] * array.shape[1] > MOST_PIXELS:
        raise InputError(f"{camera} has {TOO_LARGE}")
    return array[..., 0] if array.shape[2:] == (1,) else array


def _from_pillow(camera: str, image: Image.Image) -> np.ndarray:
    if image.width * image.height > MOST_PIXELS:
        raise InputError(f"{camera} has {TOO_LARGE}")
    try:
        upright = ImageOps.exif_transpose(image)
    except OSError as error:  # Pillow reads a file's pixels only now
        raise BrokenImageError(f"{getattr(image, 'filename', '') or camera}: {error}") from None
    if upright.mode.partition(";")[0] not in ("L", "LA", "I", "F", "RGB", "RGBA"):
        upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    return np.asarray(upright)


def _from_tensor(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dim() == 3 and tensor.shape[0] <= 4 < tensor.shape[2]:
        tensor = tensor.permute(1, 2, 0)
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _to_8_bits(array: np.ndarray, subject: str) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), nan=0, posinf=0, neginf=0)
    lowest, highest = float(values.min()), float(values.max())
    is_float = array.dtype.kind == "f"
    overshoot = 1.5 if is_float else 1  # resizing and sharpening leave floats a little outside
    if is_float and highest <= overshoot:
        white = 1
    elif is_float and highest < 8 and (values != np.rint(values)).any():
        white = 0  # too high for 0..1, and as good as black for 0..255
    elif array.dtype == np.uint16 and not (array % 257).any():
        white = 65535  # 8 bits spread over 16, however dark
    else:
        whites = (2**bits - 1 for bits in (8, 10, 12, 14, 16))
        white = next((white for white in whites if highest <= white * overshoot), 0)
    if not white or lowest < -0.25 * min(white, max(highest, 1)):
        raise InputError(
            f"{subject}: has values from {lowest:.4g} to {highest:.4g}, as if already normalised."
            " Give the image itself: 0 to 255, 0 to 1, or up to 16 bits"
        )
    if 255 < white < 65535:
        warn_once(
            f"Images whose values fit in {white.bit_length()} bits are scaled from that depth"
        )
    return np.rint(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8)


def _infrared_channels(array: np.ndarray) -> np.ndarray:
    """One channel or RGB. Raw pixels that are fully transparent become NaN."""
    if array.ndim == 2 or array.shape[2] == 3:
        return array
    pixels, last = array[..., 0] if array.shape[2] == 2 else array[..., :3], array[..., -1]
    opaque = last.max()
    is_mask = opaque in (1, 255, 65535) and np.mean((last == 0) | (last == opaque)) > 0.9
    if array.shape[2] == 4 and opaque != 0 and not is_mask:
        return last
    if array.dtype == np.uint8 or opaque == 0 or last.all():
        return pixels
    if pixels.ndim == 3 and not _is_grey(pixels):
        return pixels
    return np.where(last == 0, np.float32("nan"), array[..., 0])


def _is_grey(rgb: np.ndarray) -> bool:
    """Whether the channels differ by no more than rounding and lossy compression make them."""
    samples = np.nan_to_num(rgb[::8, ::8].astype(np.float64), posinf=0, neginf=0)
    return bool(np.ptp(samples, axis=2).mean() <= 0.03 * np.ptp(samples))


def _undo_division_by_255(array: np.ndarray) -> np.ndarray:
    if not (array.min() >= 0 and array.max() <= 1):
        return array
    levels = array.astype(np.float32) * 255
    rounded = np.rint(levels)
    tolerance = 0.07 if array.dtype == np.float16 else 1e-3
    return rounded.astype(np.uint8) if np.abs(levels - rounded).max() < tolerance else array
