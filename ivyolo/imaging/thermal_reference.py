"""``thermal.to_levels`` in torch operators that ONNX has, for exported files.

No shape and no branch depends on a value, and the image's sides may be dynamic.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.imaging.thermal import CLIPPED_SHARE, HOT_GAIN, NO_DATA, SAMPLES_A_SIDE, TELEMETRY_ROWS

_MOST_CLIPPED = int(CLIPPED_SHARE * SAMPLES_A_SIDE**2)


def to_levels(raw: Tensor, fixed_range: tuple[float, float] | None = None) -> Tensor:
    """Map a raw float32 image ``[H, W]`` to whole float32 levels from 0 to 255."""
    values = torch.where(raw.abs() < -NO_DATA, raw, NO_DATA)
    if fixed_range is None:
        low, high, peak = _measure(values)
    else:
        low, high = (values.new_tensor(end) for end in fixed_range)
        peak = high
    span = torch.where(high > low, high - low, 1.0)
    t = (torch.minimum(torch.maximum(values, low), peak) - low) / span
    curve = t.clamp(max=1) + HOT_GAIN * t.clamp(min=1).log()
    top = 1 + HOT_GAIN * ((peak - low) / span).clamp(min=1).log()
    return torch.where(high > low, (curve * (255 / top)).round(), 0.0)


def _measure(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Step by step as ``thermal._measure``, which has the reasons."""
    all_rows, all_columns = (torch.arange(side) for side in values.shape)
    height, width = all_rows[-1] + 1, all_columns[-1] + 1
    odd = torch.arange(1, 2 * SAMPLES_A_SIDE, 2)
    rows, columns = (
        torch.div(odd * side, 2 * SAMPLES_A_SIDE, rounding_mode="trunc") for side in (height, width)
    )
    neighbours = [
        values.index_select(0, row).index_select(1, column)
        for row in ((rows - 1).clamp(min=0), rows, torch.minimum(rows + 1, height - 1))
        for column in ((columns - 1).clamp(min=0), columns, torch.minimum(columns + 1, width - 1))
    ]
    samples = _median_of_nine(neighbours)
    known = samples > NO_DATA
    margin = torch.where(height >= 8 * TELEMETRY_ROWS, TELEMETRY_ROWS, 0)
    inner = known & ((rows >= margin) & (rows < height - margin))[:, None]

    lowest, highest = _lowest(samples, inner), -_lowest(-samples, inner)
    trusted = inner & (samples > lowest) & (samples < highest)
    low, high = _middle_range(samples, trusted)
    enough = (10 * trusted.float().sum() >= known.float().sum()) & (high > low)
    floor = torch.where(enough, low - (high - low) / 2, NO_DATA)
    ceiling = torch.where(enough, high + (high - low) / 2, -NO_DATA)
    known = trusted | (known & (samples >= floor) & (samples <= ceiling))
    low, high = _middle_range(samples, known)

    corner = torch.stack([values[0, 0], values[0, -1], values[-1, 0], values[-1, -1]]).max()
    padding = torch.where((corner == highest) & (highest > ceiling), highest, -NO_DATA)
    in_scene = ((all_rows >= margin) & (all_rows < height - margin))[:, None] & (values < padding)
    scene = torch.where(in_scene, values, NO_DATA)
    peak = torch.maximum(high, -functional.max_pool2d(-scene[None, None], 2, stride=1).min())
    flat = high <= low
    return torch.where(flat, _lowest(samples, known), low), torch.where(flat, peak, high), peak


def _lowest(samples: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, samples, -NO_DATA).min()


def _middle_range(samples: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    rank = (CLIPPED_SHARE * mask.float().sum()).long().reshape(1)
    minus_low, high = (
        torch.where(mask, signed, NO_DATA).flatten().topk(_MOST_CLIPPED + 1).values.gather(0, rank)
        for signed in (-samples, samples)
    )
    return -minus_low[0], high[0]


def _sorted_three(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = torch.minimum(a, b), torch.maximum(a, b)
    return torch.minimum(low, c), torch.maximum(low, torch.minimum(high, c)), torch.maximum(high, c)


def _median_of_nine(values: list[Tensor]) -> Tensor:
    """Of three sorted triples: the median of the highest low, middle middle and lowest high."""
    triples = (_sorted_three(*values[start : start + 3]) for start in (0, 3, 6))
    lows, middles, highs = zip(*triples, strict=True)
    return _sorted_three(
        _sorted_three(*lows)[2], _sorted_three(*middles)[1], _sorted_three(*highs)[0]
    )[1]
