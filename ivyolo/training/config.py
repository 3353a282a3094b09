"""What a run is asked to do, and the recipes that it can follow."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from ivyolo._support.files import AnyPath
from ivyolo.errors import InputError
from ivyolo.model.config import ModelConfig
from ivyolo.model.input_settings import check_image_size


@dataclass(frozen=True)
class Recipe:
    """How to learn. The defaults are ours; ``PRESETS["paper"]`` is the paper's."""

    optimizer: str = "muon"  # Muon for the convolutions and AdamW for the rest, or "adamw" for all
    learning_rate: float = 0.014
    weight_decay: float = 0.1
    warmup_epochs: float = 3.0
    hold: float = 0.3  # the share of the run before the rate starts its straight fall to 1%
    average_over: float = 0.1  # the share of the steps so far that the weights' average spans

    box_loss: str = "focaler-ciou"  # or "piou2", or "probiou"
    box_gain: float = 7.5
    class_gain: float = 1.0
    dfl_gain: float = 1.5
    top_k: int = 10

    mosaic: float = 1.0  # the share of images that are made of four
    mosaic_draws: int = 3  # of which the one with most objects, and most kinds, is used
    plain_epochs: int = 10  # at the end, with no mosaic; never more than a quarter of the run
    zoom: float = 1.5  # images shrink or grow by up to this factor
    shift: float = 0.1
    flip: float = 0.5
    rotation: float = 0.5  # the share of images turned by any angle, where boxes are rotated
    colour: float = 1.0  # the strength of changes in colour, gain and contrast
    visible_dropout: float = 0.12  # the share of pictures that lose this camera
    infrared_dropout: float = 0.24
    drift: float = 0.01  # how far one camera may be displaced, as a share of the image size

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise InputError(
                    f"{name} must be {' or '.join(allowed)}, not {getattr(self, name)!r}"
                )
        for name, value in vars(self).items():
            low, high = _RANGES.get(name, (0, math.inf))
            if name not in _CHOICES and not (math.isfinite(value) and low <= value <= high):
                raise InputError(f"{name} must be from {low} to {high}, not {value}")

    def changed(self, settings: dict[str, str]) -> "Recipe":
        """With fields set from text, as the command line gives it."""
        values = {}
        for name, text in settings.items():
            if name not in vars(self):
                raise InputError(f"the recipe has no {name}, only {', '.join(vars(self))}")
            kind = type(getattr(Recipe(), name))
            try:
                values[name] = kind(text)
            except ValueError:
                raise InputError(f"{name} must be of type {kind.__name__}, not {text!r}") from None
        return dataclasses.replace(self, **values)


_CHOICES = {"optimizer": ("muon", "adamw"), "box_loss": ("focaler-ciou", "piou2", "probiou")}
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("hold", "average_over", "mosaic", "shift", "flip", "rotation"), (0, 1)),
    **dict.fromkeys(("visible_dropout", "infrared_dropout"), (0, 0.5)),
    **{"mosaic_draws": (1, 100), "top_k": (1, 32), "zoom": (1, 10), "drift": (0, 0.25)},
}

PRESETS = {
    "default": Recipe(),
    "paper": Recipe(
        optimizer="adamw",
        learning_rate=0.001,
        weight_decay=0.0005,
        hold=0.0,
        class_gain=0.5,
        rotation=0.0,
        mosaic_draws=1,
        visible_dropout=0.0,
        infrared_dropout=0.0,
        drift=0.0,
    ),
}


@dataclass(frozen=True)
class TrainConfig:
    """A run. The classes and the kind of box come from the data set."""

    data: AnyPath
    out: AnyPath
    epochs: int = 300
    batch_size: int = 32  # images to a step of the optimizer, over all processes
    accumulate: int = 1  # passes into which a step is divided, to save memory
    image_size: int = 640
    seed: int = 0
    recipe: Recipe = PRESETS["default"]
    weights: AnyPath | None = None  # a checkpoint to fine-tune, whose shape the network then takes
    homography: Any = None

    # Fields of ModelConfig. None takes its default, or the value that `weights` has.
    scale: str | None = None
    bi_fusion: bool | None = None
    shuffle_spp: bool | None = None
    p2: bool | None = None
    cameras: str | None = None

    precision: str = "auto"
    validate_every: int = 1  # epochs; the last is always validated
    resume: bool = False
    device: str = "auto"
    cache_gigabytes: float = 4.0  # for decoded images, in each process
    tensorboard: bool = False
    deterministic: bool = True  # False leaves cuDNN's flags as the process has them

    def __post_init__(self) -> None:
        check_image_size(self.image_size)
        for name in ("epochs", "batch_size", "accumulate", "validate_every"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")
        if not 0 <= self.seed < 2**63 or not self.cache_gigabytes >= 0:
            raise InputError(
                "seed and cache_gigabytes must not be negative, nor the seed above 2^63"
            )

    def network_settings(self) -> dict[str, Any]:
        """The fields of :class:`ModelConfig` that this run sets."""
        values = {f.name: getattr(self, f.name, None) for f in dataclasses.fields(ModelConfig)}
        return {name: value for name, value in values.items() if value is not None}
