"""The options of a call to the Detector, checked and resolved against its weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ivyolo.errors import InputError
from ivyolo.imaging.registration import as_homography
from ivyolo.inference.engine import Limits
from ivyolo.model.input_settings import MULTIPLE, InputSettings

CONFIDENCE = 0.25
IOU = 0.5
MAX_DETECTIONS = 300

ClassKey = str | int  # a class's name, or its position in the names
Confidence = float | Sequence[float] | Mapping[ClassKey, float]
Classes = ClassKey | Iterable[ClassKey] | None


class CallSettings(NamedTuple):
    """Everything that decides one call's results, besides the network."""

    limits: Limits  # for one run of the network: a frame, or one tile of it
    inputs: InputSettings
    tile_size: int | None  # in source pixels; None where frames are not tiled
    frame_limit: int | None  # the most detections in a tiled frame, if the caller set it
    warn_truncated: bool


def checked_limits(
    names: Sequence[str],
    confidence: Confidence = CONFIDENCE,
    iou: float = IOU,
    max_detections: int | None = None,
    classes: Classes = None,
    class_agnostic: bool = False,
) -> Limits:
    """A user's thresholds in the form that engines take."""
    if max_detections is None:
        max_detections = MAX_DETECTIONS
    if not 1 <= max_detections < math.inf:
        raise InputError(f"max_detections must be at least 1, not {max_detections}")
    return Limits(
        confidence=_thresholds(names, confidence, classes),
        iou=_fraction("iou", iou),
        max_detections=int(max_detections),
        class_agnostic=bool(class_agnostic),
    )


def changed_settings(stored: InputSettings, homography: Any, thermal: Any) -> InputSettings:
    """The settings stored with the weights, with a user's ``homography=`` and ``thermal=``."""
    if homography is None:
        homography = stored.homography
    return InputSettings(
        thermal=stored.thermal.updated(thermal),
        homography=None if homography is False else as_homography(homography),
    )


def checked_tile_size(tile: bool | int, default: int) -> int | None:
    """The side of a tile for a user's ``tile=``, or None for no tiles."""
    if tile is None or isinstance(tile, bool | np.bool_):
        return default if tile else None
    if not isinstance(tile, Integral) or tile < MULTIPLE:
        raise InputError(f"tile must be True, or a side of {MULTIPLE} pixels or more, not {tile!r}")
    return int(tile)


def _thresholds(
    names: Sequence[str], confidence: Any, classes: Classes
) -> float | tuple[float, ...]:
    if isinstance(confidence, Mapping):
        thresholds = [CONFIDENCE] * len(names)
        for key, value in confidence.items():
            thresholds[_label_of(key, names)] = _fraction("confidence", value)
    elif isinstance(confidence, float) or np.ndim(confidence) == 0:
        if classes is None:
            return _fraction("confidence", confidence)
        thresholds = [_fraction("confidence", confidence)] * len(names)
    else:
        thresholds = [_fraction("confidence", value) for value in confidence]
        if len(thresholds) != len(names):
            raise InputError(f"confidence has {len(thresholds)} values, for {len(names)} classes")
    if classes is None:
        return tuple(thresholds)

    keys: Any = [classes] if isinstance(classes, str | Integral) else classes
    wanted = {_label_of(key, names) for key in keys}
    if not wanted:
        raise InputError("classes is empty; leave it out to detect every class")
    return tuple(value if label in wanted else math.inf for label, value in enumerate(thresholds))


def _label_of(key: Any, names: Sequence[str]) -> int:
    """A name goes before a position, so a class that is named "2" can be asked for."""
    text = str(key.item() if hasattr(key, "item") else key)
    if isinstance(key, str):
        if key in names:
            return names.index(key)
        folded = [name.casefold() for name in names]
        if folded.count(key.casefold()) == 1:
            return folded.index(key.casefold())
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise InputError(f"class {key!r} is not among the {len(names)} names ({', '.join(names)})")


def _fraction(name: str, value: Any) -> float:
    try:
        if 0 <= value <= 1:
            return float(value)
    except TypeError:
        pass
    raise InputError(f"{name} must be from 0 to 1, not {value!r}")
