"""Images from files, arrays and tensors, as 8-bit RGB (visible) or 8-bit grey (infrared)."""

import os
import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from ivyolo._support.files import MEGABYTE, AnyPath, read_bytes, write_bytes
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.model.input_settings import ThermalLevels

ImageLike = AnyPath | np.ndarray | Tensor
Size = tuple[int, int]  # width, height

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm"})
MOST_PIXELS = 64_000_000
_TOO_LARGE = f"more than the limit of {MOST_PIXELS // 10**6} megapixels"
_ORIENTATION = 0x0112

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def size_of(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def _checked_header(path: AnyPath) -> Size | None:
    """The size that the header states, if it is one that Pillow knows. Refuses a huge image."""
    try:
        with Image.open(path) as image:
            sideways = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) in range(5, 9)
            if image.width * image.height <= MOST_PIXELS:
                return (image.height, image.width) if sideways else image.size
    except Image.DecompressionBombError:
        pass
    except (OSError, ValueError):
        return None
    raise BrokenImageError(f"{path}: {_TOO_LARGE}")


def read_size(path: AnyPath) -> Size:
    return _checked_header(path) or size_of(read_image(path))


def looks_readable(path: AnyPath) -> bool:
    """Whether the file starts like an image. It reads no pixels."""
    return cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]


def read_image(path: AnyPath) -> np.ndarray:
    """Height x width (x RGB), at the file's own depth."""
    _checked_header(path)
    try:
        content = np.frombuffer(read_bytes(path, 1024 * MEGABYTE), np.uint8)
        image = cv2.imdecode(content, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    except InputError as error:
        raise BrokenImageError(str(error)) from None
    except cv2.error:
        image = None
    if image is None:
        raise BrokenImageError(f"{path}: not an image, or one that is damaged or cut short")
    return from_bgr(image)


def from_bgr(image: np.ndarray) -> np.ndarray:
    if image.ndim == 2:
        return image
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if image.dtype == np.uint8 else image[..., 2::-1]


def write_image(path: Path, image: np.ndarray) -> None:
    """Write an 8-bit RGB or grey image, in the format of the suffix."""
    write_bytes(path, cv2.imencode(path.suffix, from_bgr(image))[1].tobytes())


def _as_array(camera: str, image: ImageLike) -> np.ndarray:
    """Height x width, or height x width x 3."""
    if isinstance(image, str | os.PathLike):
        image = read_image(image)
    elif isinstance(image, Tensor):
        tensor = image.detach().cpu()
        if tensor.dim() == 3 and tensor.shape[0] in (1, 3) and tensor.shape[2] not in (1, 3):
            tensor = tensor.permute(1, 2, 0)
        image = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    image = np.asarray(image)
    if image.dtype.kind not in "uif":
        raise InputError(f"{camera} must be a path, or an array or tensor of numbers")
    if image.size == 0 or image.shape[2:] not in ((), (1,), (3,), (4,)) or image.ndim < 2:
        raise InputError(
            f"{camera} has shape {list(image.shape)}, but must be height x width (x RGB);"
            " pass several images as a list"
        )
    if image.shape[0] * image.shape[1] > MOST_PIXELS:
        raise InputError(f"{camera} has {_TOO_LARGE}")
    if image.ndim == 2:
        return image
    return image[..., 0] if image.shape[2] == 1 else image[..., :3]


def as_visible(image: ImageLike) -> np.ndarray:
    """8-bit RGB. 16 bits span their whole range; other types are 0..1, or else 0..255."""
    array = _as_array("visible", image)
    if array.dtype != np.uint8:
        values = np.nan_to_num(array.astype(np.float32), nan=0, posinf=0, neginf=0)
        unit = array.dtype.kind == "f" and values.max() < 2
        gain = 1 / 257 if array.dtype == np.uint16 else 255 if unit else 1
        array = np.rint(values * np.float32(gain)).clip(0, 255).astype(np.uint8)
    array = np.ascontiguousarray(array)
    return cv2.cvtColor(array, cv2.COLOR_GRAY2RGB) if array.ndim == 2 else array


def as_infrared(image: ImageLike, levels: ThermalLevels | None = None) -> np.ndarray:
    """8-bit grey in which hot is bright."""
    levels = levels or ThermalLevels()
    grey = _as_grey(image, levels.range)
    return 255 - grey if levels.black_hot else grey


def _as_grey(image: ImageLike, fixed_range: tuple[float, float] | None) -> np.ndarray:
    """8-bit grey. 8-bit levels stay as they are, even when divided by 255; others are stretched."""
    array = _as_array("infrared", image)
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        levels = array.astype(np.float32) * 255
        if np.abs(levels - np.rint(levels)).max() < 1e-3:
            array = np.rint(levels).astype(np.uint8)
    if array.dtype != np.uint8:
        raw = array if array.ndim == 2 else array.mean(2, dtype=np.float64)
        if fixed_range is None:
            return stretch(raw)
        return np.rint(np.interp(np.nan_to_num(raw), fixed_range, (0, 255))).astype(np.uint8)
    array = np.ascontiguousarray(array)
    return array if array.ndim == 2 else cv2.cvtColor(array, cv2.COLOR_RGB2GRAY)


def stretch(thermal: np.ndarray) -> np.ndarray:
    """Spread the middle 99% of a raw thermal image over 0..255.

    The range is measured on a 3 x 3 median, so that stuck pixels and dead lines do not count,
    however many they are. What is not finite becomes 0.
    """
    values = np.ascontiguousarray(thermal, dtype=np.float32)
    finite = np.isfinite(values)
    if not finite.all():
        values = np.where(finite, values, np.median(values[finite]) if finite.any() else 0)
        values = values.astype(np.float32)
    smooth = cv2.medianBlur(values, 3)
    step = max(1, round(smooth.size**0.5 / 256))
    low, high = np.percentile(smooth[::step, ::step], (0.5, 99.5))
    if high <= low:  # a flat scene, with something small in it
        low, high = smooth.min(), smooth.max()
    scaled = (values.clip(low, high) - np.float32(low)) / np.float32((high - low) or 1)
    return np.rint(scaled * 255).astype(np.uint8) * finite
