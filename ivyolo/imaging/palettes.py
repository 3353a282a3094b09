"""From a false-colour infrared image back to its levels."""

import functools

import cv2
import numpy as np

from ivyolo.errors import InputError
from ivyolo.imaging.losses import warn_once
from ivyolo.model.input_settings import PALETTES

_FROM_MATPLOTLIB = ("rainbow", "coolwarm")
_SAMPLES_A_SIDE = 20
_GREY_CHROMA = 16  # the most by which a grey pixel's channels differ after lossy compression
# Compression also moves colours off their palette: in RGB, on average, by a few units, or by a
# share of the spread of the image's colours.
_LEAST_TOLERANCE = 4
_RELATIVE_TOLERANCE = 0.17
_LARGEST_IRON_STEP = 30


def to_grey(image: np.ndarray, palette: str, subject: str) -> np.ndarray:
    """The levels of an 8-bit RGB image. ``palette`` is as in ``ThermalLevels``."""
    if palette != "luma":
        palette = _recognise(image, palette, subject)
    if palette == "luma":
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return _invert(image, palette)


def _recognise(image: np.ndarray, palette: str, subject: str) -> str:
    """The name of the palette that the image's colours come from, or ``luma``."""
    down, across = (max(1, side // _SAMPLES_A_SIDE) for side in image.shape[:2])
    samples = image[down // 2 :: down, across // 2 :: across].reshape(-1, 3)
    red, green, blue = samples.T
    chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    if chroma.max() <= _GREY_CHROMA:
        return "luma"
    if palette != "auto":
        return palette
    distances = {name: _nearest(samples, name)[1].mean() for name in PALETTES}
    best = min(distances, key=distances.__getitem__)
    spread = float(np.linalg.norm(samples.std(axis=0)))
    is_like_iron = _is_like_iron(samples)  # as inferno is too, so that must match more closely
    tolerance = _RELATIVE_TOLERANCE * spread / (2 if is_like_iron else 1)
    if distances[best] <= max(_LEAST_TOLERANCE, tolerance):
        return best
    if np.mean(chroma > _GREY_CHROMA) < 0.1:
        warn_once(
            "Grey infrared images have coloured parts, which are read by their brightness. If the"
            " colour marks what is hottest, record in plain white-hot"
        )
        return "luma"
    if is_like_iron:
        warn_once("Infrared images in an iron-like palette are read by their brightness")
        return "luma"
    raise InputError(
        f"{subject}: an infrared image in colours of no known palette. Check that the cameras are"
        " not swapped. Record in white-hot, name the palette, or choose `luma` to use the colours'"
        " brightness, which is right only for weights trained on it"
    )


def _is_like_iron(samples: np.ndarray) -> bool:
    """Each maker has its own ironbow. All brighten steadily, and none passes through green."""
    if (samples[:, 1] > samples[:, 0].astype(int) + 2 * _GREY_CHROMA).any():
        return False
    luma = cv2.cvtColor(samples[None], cv2.COLOR_RGB2GRAY)[0]
    ordered = samples[np.argsort(luma)].astype(np.float32)
    # In such a palette, pixels that are next to each other in brightness are alike in colour.
    steps = np.linalg.norm(np.diff(ordered, axis=0), axis=1)
    return bool(steps.sum() <= _LARGEST_IRON_STEP * len(steps))


@functools.cache
def _colours(palette: str) -> np.ndarray:
    """RGB ``[256, 3]``, from cold to hot."""
    levels = np.arange(256, dtype=np.uint8)
    if palette in _FROM_MATPLOTLIB:
        from matplotlib import colormaps

        return np.asarray(colormaps[palette](levels, bytes=True), np.float32)[:, :3]
    code = getattr(cv2, f"COLORMAP_{palette.removeprefix('opencv_').upper()}")
    return cv2.applyColorMap(levels[None], code)[0, :, ::-1].astype(np.float32)


def _nearest(colours: np.ndarray, palette: str) -> tuple[np.ndarray, np.ndarray]:
    """For each of the colours ``[N, 3]``, the nearest level of the palette and its distance."""
    entries, colours = _colours(palette), colours.astype(np.float32)
    levels = (np.square(entries).sum(1) - 2 * colours @ entries.T).argmin(1)
    return levels, np.linalg.norm(entries[levels] - colours, axis=1)


@functools.lru_cache(maxsize=2)
def _lookup_table(palette: str) -> np.ndarray:
    """One more than the level of each 24-bit colour, or 0 until that colour is first met."""
    return np.zeros(1 << 24, np.uint16)


def _invert(image: np.ndarray, palette: str) -> np.ndarray:
    table = _lookup_table(palette)
    codes = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA).view("<u4")[..., 0] & 0xFFFFFF
    levels = table.take(codes)
    if not levels.all():
        unmet = np.unique(codes[levels == 0]).astype("<u4")
        for chunk in np.array_split(unmet, len(unmet) // 4096 + 1):
            table[chunk] = _nearest(chunk.view(np.uint8).reshape(-1, 4)[:, :3], palette)[0] + 1
        levels = table.take(codes)
    return (levels - 1).astype(np.uint8)
