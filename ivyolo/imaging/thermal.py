"""From raw thermal values to 8-bit levels."""

import cv2
import numpy as np

NO_DATA = -1e30  # stands in for NaN, infinities and the float32 extremes that GIS tools use
CLIPPED_SHARE = 0.005  # of the pixels, at each end of the range
TELEMETRY_ROWS = 4  # the most rows that a camera adds above or below its image
HOT_GAIN = 0.15  # the weight of the logarithm above the range
SAMPLES_A_SIDE = 256  # of the grid on which the range is measured


def to_levels(raw: np.ndarray, fixed_range: tuple[float, float] | None = None) -> np.ndarray:
    """Map a raw image ``[H, W]`` to uint8. What is not finite becomes 0.

    With ``t = (raw - low) / (high - low)``, the level is proportional to ``t`` up to 1, and to
    ``1 + HOT_GAIN * log(t)`` from there to the ``peak``, which becomes 255. The scene's range is
    thus linear, while a small hot target stays brighter than a warm one. A ``fixed_range`` is
    ``(low, high)``, with the peak at ``high``.
    """
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(raw, dtype=np.float32)
    if raw.dtype.kind == "f":
        values = np.where(np.abs(values) < -NO_DATA, values, np.float32(NO_DATA))
    low, high, peak = _measure(values) if fixed_range is None else (*fixed_range, fixed_range[1])
    if high <= low:
        return np.zeros(values.shape, np.uint8)

    t = (values.clip(low, peak) - np.float32(low)) / np.float32(high - low)
    hot = t > 1
    t[hot] = 1 + HOT_GAIN * np.log(t[hot])
    top = 1 + HOT_GAIN * np.log((peak - low) / (high - low))
    return cv2.convertScaleAbs(t, alpha=255 / top)


def _measure(values: np.ndarray) -> tuple[float, float, float]:
    """The scene's ``low``, ``high`` and ``peak``, without dead pixels, padding or telemetry."""
    # A 3 x 3 median removes stuck pixels and dead lines, however many they are.
    odd = np.arange(1, 2 * SAMPLES_A_SIDE, 2)
    rows, columns = (odd * side // (2 * SAMPLES_A_SIDE) for side in values.shape)
    samples = cv2.medianBlur(values, 3)[rows].take(columns, axis=1)
    known = samples > NO_DATA
    if not known.any():
        return 0, 0, 0
    margin = TELEMETRY_ROWS if len(values) >= 8 * TELEMETRY_ROWS else 0
    inner = known & ((rows >= margin) & (rows < len(values) - margin))[:, None]

    # Padding is the lowest or the highest value, and telemetry is in the outer rows. These
    # suspects are left out if they lie further from the other samples than half of their range.
    lowest = samples.min(where=inner, initial=np.inf)
    highest = samples.max(where=inner, initial=-np.inf)
    trusted = inner & (samples > lowest) & (samples < highest)
    ceiling = np.inf
    if 10 * np.count_nonzero(trusted) >= np.count_nonzero(known):
        low, high = _middle_range(samples[trusted])
        if high > low:
            floor, ceiling = low - (high - low) / 2, high + (high - low) / 2
            known = trusted | ((samples >= floor) & (samples <= ceiling))
    low, high = _middle_range(samples[known])

    # The peak is the hottest 2 x 2 block. A hot value that reaches a corner is padding.
    scene = values[margin : len(values) - margin]
    corner = values[[0, 0, -1, -1], [0, -1, 0, -1]].max()
    if corner == highest and highest > ceiling:
        scene = np.where(scene < highest, scene, np.float32(NO_DATA))
    blocks = cv2.erode(scene, np.ones((2, 2), np.uint8), borderValue=(NO_DATA,))
    peak = max(high, float(blocks.max()))
    if high <= low:  # a flat scene, with something small in it
        low, high = float(samples[known].min()), peak
    return low, high, peak


def _middle_range(samples: np.ndarray) -> tuple[float, float]:
    rank = int(CLIPPED_SHARE * len(samples))
    ordered = np.sort(samples)
    return float(ordered[rank]), float(ordered[-1 - rank])
