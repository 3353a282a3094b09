"""How pixels reach the network. These settings are stored with the weights."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ivyolo.errors import InputError

MULTIPLE = 32  # the coarsest stride, which divides both sides of an input
LARGEST_IMAGE_SIZE = 8192
PALETTES = (
    "inferno",
    "magma",
    "plasma",
    "viridis",
    "cividis",
    "parula",
    "hot",
    "cool",
    "jet",
    "turbo",
    "hsv",
    "rainbow",
    "opencv_rainbow",
    "coolwarm",
)


def check_image_size(image_size: int) -> int:
    """Return ``image_size`` if the network can run at it."""
    if not isinstance(image_size, int) or not MULTIPLE <= image_size <= LARGEST_IMAGE_SIZE:
        raise InputError(
            f"image_size must be from {MULTIPLE} to {LARGEST_IMAGE_SIZE}, not {image_size}"
        )
    return image_size


@dataclass(frozen=True)
class ThermalLevels:
    """How an infrared image becomes the 8-bit, white-hot levels that the network sees.

    ``range`` holds the raw values that become 0 and 255. Without it each raw image is stretched by
    its own contrast. 8-bit images are never stretched. ``black_hot`` says that the camera shows
    hot things dark. ``palette`` is for false colour: ``auto`` recognises it in each image, a name
    from ``PALETTES`` fixes it, and ``luma`` takes the brightness of the colours.
    """

    range: tuple[float, float] | None = None
    black_hot: bool = False
    palette: str = "auto"

    def __post_init__(self) -> None:
        if self.range is not None:
            object.__setattr__(self, "range", _checked_range(self.range))
        if not isinstance(self.black_hot, bool):
            raise InputError(f"black_hot must be true or false, not {self.black_hot!r}")
        choices = ("auto", "luma", *PALETTES)
        if self.palette not in choices:
            raise InputError(f"palette must be one of {', '.join(choices)}, not {self.palette!r}")

    def updated(self, changes: "ThermalLevels | Mapping[str, Any] | None") -> "ThermalLevels":
        """These levels with a user's ``thermal=``: other levels, some of the fields, or None."""
        if changes is None:
            return self
        if isinstance(changes, ThermalLevels):
            return changes
        fields = asdict(self)
        if not isinstance(changes, Mapping) or not changes.keys() <= fields.keys():
            raise InputError(f"thermal takes {', '.join(fields)}, not {changes!r}")
        return replace(self, **changes)

    def to_json(self) -> dict[str, Any]:
        """Plain lists and numbers, for JSON or YAML."""
        return asdict(self) | {"range": None if self.range is None else list(self.range)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "ThermalLevels":
        """The inverse of ``to_json``. A missing key takes its default."""
        return cls().updated(values)


def _checked_range(value: Any) -> tuple[float, float]:
    try:
        low, high = np.asarray(value, np.float64).reshape(2).tolist()
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"the thermal range must be two numbers, the lower first, not {value!r}")
    return low, high


@dataclass(frozen=True)
class Homography:
    """A 3 x 3 map from visible pixels to infrared pixels; ``np.asarray`` gives the matrix.

    It holds only for images of the sizes (width, height) that it was fitted on. They are None
    where they are not known, as for nine bare numbers.
    """

    matrix: tuple[tuple[float, ...], ...]
    visible_size: tuple[int, int] | None = None
    infrared_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        try:
            matrix = np.array(self.matrix, dtype=np.float64).reshape(3, 3)
        except (TypeError, ValueError):
            raise InputError("a homography is nine numbers, or a file that holds them") from None
        if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < 3:
            raise InputError("the homography cannot be inverted")
        object.__setattr__(self, "matrix", tuple(map(tuple, matrix.tolist())))
        for name in ("visible_size", "infrared_size"):
            object.__setattr__(self, name, _checked_size(name, getattr(self, name)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.matrix, dtype=dtype)

    def tolist(self) -> list[list[float]]:
        """The matrix as lists."""
        return [list(row) for row in self.matrix]

    def fits(self, visible_size: tuple[int, int], infrared_size: tuple[int, int]) -> bool:
        """Whether images of these sizes are ones that it is for, as far as is known."""
        visible_fits = self.visible_size in (None, visible_size)
        return visible_fits and self.infrared_size in (None, infrared_size)

    def to_json(self) -> dict[str, Any]:
        """Plain lists and numbers, for JSON or YAML."""
        sizes = {"visible_size": self.visible_size, "infrared_size": self.infrared_size}
        known = {name: list(size) for name, size in sizes.items() if size is not None}
        return {"matrix": self.tolist(), **known}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Homography":
        """The inverse of ``to_json``."""
        keys = ("matrix", "visible_size", "infrared_size")
        if "matrix" not in values or not values.keys() <= set(keys):
            raise InputError(f"a homography has a matrix, and may have {keys[1]} and {keys[2]}")
        return cls(**values)


def _checked_size(name: str, size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    is_pair = isinstance(size, list | tuple) and len(size) == 2
    if not is_pair or not all(isinstance(side, int | np.integer) and side > 0 for side in size):
        raise InputError(f"the homography's {name} must be [width, height], not {size!r}")
    return int(size[0]), int(size[1])


@dataclass(frozen=True)
class InputSettings:
    """What was done to the training images, and so must be done to all others."""

    thermal: ThermalLevels = field(default_factory=ThermalLevels)
    homography: Homography | None = None

    def to_json(self) -> dict[str, Any]:
        """Plain lists and numbers, for JSON or YAML."""
        homography = None if self.homography is None else self.homography.to_json()
        return {"thermal": self.thermal.to_json(), "homography": homography}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "InputSettings":
        """The inverse of ``to_json``. A missing key takes its default."""
        homography = values.get("homography")
        return cls(
            thermal=ThermalLevels.from_json(values.get("thermal", {})),
            homography=None if homography is None else Homography.from_json(homography),
        )
