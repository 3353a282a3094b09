"""What a run is asked to do, and the recipes that it can follow."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ivyolo._support.files import AnyPath
from ivyolo.errors import InputError
from ivyolo.model.config import ModelConfig
from ivyolo.model.input_settings import ThermalLevels, check_image_size


@dataclass(frozen=True)
class Recipe:
    """The optimizer, the losses and the augmentation. ``PRESETS`` has ready-made recipes."""

    optimizer: str = "muon"  # Muon for hidden layers and AdamW for the rest, or "adamw" for all
    learning_rate: float | None = 0.014  # None chooses it by the score of the starting weights
    weight_decay: float = 0.1
    warmup_epochs: float = 3.0
    hold: float = 0.3  # the share of the run after which the rate falls linearly to 1%
    average_over: float = 0.1  # the EMA's window, as a share of the steps so far

    box_loss: str = "focaler-ciou"  # or "piou2", or "probiou"
    box_gain: float = 7.5
    class_gain: float = 1.0
    dfl_gain: float = 1.5
    top_k: int = 10  # the most anchors that task-aligned assignment gives to an object

    mosaic: float = 1.0  # the share of training images that are made of four samples
    mosaic_draws: int = 3  # random mosaics drawn for each; the one with the most objects is used
    plain_epochs: int = 10  # final epochs without mosaic; never more than a quarter of the run
    zoom: float = 1.5  # images shrink or grow by up to this factor
    shift: float = 0.1  # an image without mosaic moves by up to this share of its size
    flip: float = 0.5  # the share of images that are mirrored
    rotation: float = 0.5  # the share of images rotated by any angle, if the boxes are rotated
    colour: float = 1.0  # the strength of changes in colour, gain and contrast
    visible_dropout: float = 0.12  # the share of pairs in which this camera's image is blanked
    infrared_dropout: float = 0.24
    drift: float = 0.01  # one image of a pair moves by up to this share of the image size

    rare_threshold: float = 0.25  # a class in less than this share of the images is oversampled
    pretrained_rate: float = 0.15  # the share of the learning rate that a pretrained backbone gets

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise InputError(
                    f"{name} must be {' or '.join(allowed)}, not {getattr(self, name)!r}"
                )
        for name, value in vars(self).items():
            low, high = _RANGES.get(name, (0, math.inf))
            if name in _CHOICES or (name, value) == ("learning_rate", None):
                continue
            if not (math.isfinite(value) and low <= value <= high):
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
_RANGES: dict[str, tuple[float, float]] = {  # any other number is from 0 upwards
    "hold": (0, 1),
    "average_over": (0, 1),
    "top_k": (1, 32),
    "mosaic": (0, 1),
    "mosaic_draws": (1, 100),
    "zoom": (1, 10),
    "shift": (0, 1),
    "flip": (0, 1),
    "rotation": (0, 1),
    "visible_dropout": (0, 0.5),
    "infrared_dropout": (0, 0.5),
    "drift": (0, 0.25),
    "rare_threshold": (0, 1),
}

PRESETS = {
    "default": Recipe(),
    "fine-tune": Recipe(learning_rate=None, hold=0.0),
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
        rare_threshold=0.0,
    ),
}


@dataclass(frozen=True)
class TrainConfig:
    """A run's settings. The classes and the kind of box come from the data set.

    A setting that is left out has the default below, with two exceptions. With ``resume`` it is
    what the run began with. With ``weights``, the recipe is ``PRESETS["fine-tune"]``, and the image
    size and the thermal levels are those of the weights.
    """

    data: AnyPath
    out: AnyPath
    epochs: int = 300
    batch_size: int = 32  # images in one step of the optimizer, over all processes
    accumulate: int = 1  # passes into which a step is divided, to save memory
    image_size: int = 640
    seed: int = 0
    recipe: Recipe = PRESETS["default"]
    weights: AnyPath | None = None  # a checkpoint to fine-tune
    homography: Any = None  # visible pixels to infrared ones: a matrix, or a file that holds one

    # Fields of ModelConfig. None takes its default, or the value that `weights` has.
    scale: str | None = None
    bi_fusion: bool | None = None
    shuffle_spp: bool | None = None
    p2: bool | None = None
    cameras: str | None = None

    precision: str = "auto"
    validate_every: int = 1  # in epochs; the last epoch is always validated
    resume: bool = False
    device: str = "auto"
    cache_gigabytes: float | None = None  # decoded images in each process; None fits free memory
    tensorboard: bool = False

    _: KW_ONLY
    backbone: str | None = (
        None  # a field of ModelConfig too: a pretrained timm model, or its folder
    )
    thermal: ThermalLevels | Mapping[str, Any] | None = None  # or some of ThermalLevels' fields
    tile: bool = False  # train on tiles of `image_size` pixels, and do not resize the frames
    freeze: Sequence[str] = ()  # modules or parameters that do not train, such as "backbone"
    patience: int | None = None  # stop after this many epochs without a better score
    deterministic: bool = True  # False leaves cuDNN's flags as the process has them

    def __new__(cls, *args: Any, **kwargs: Any) -> "TrainConfig":
        config = super().__new__(cls)
        positional = [field.name for field in dataclasses.fields(cls)][: len(args)]
        vars(config)["_given"] = {*positional, *kwargs}
        return config

    def __post_init__(self) -> None:
        check_image_size(self.image_size)
        for name in ("epochs", "batch_size", "accumulate", "validate_every", "patience"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")
        if not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be from 0 to 2^63, not {self.seed}")
        if self.cache_gigabytes is not None and not self.cache_gigabytes >= 0:
            raise InputError(f"cache_gigabytes must be 0 or more, not {self.cache_gigabytes}")
        names = [self.freeze] if isinstance(self.freeze, str) else self.freeze
        object.__setattr__(self, "freeze", tuple(names))

    def given(self) -> dict[str, Any]:
        """The settings that were passed, even at their default value, other than as None."""
        values = {name: getattr(self, name) for name in vars(self)["_given"]}
        return {name: value for name, value in values.items() if value is not None}

    def network_settings(self) -> dict[str, Any]:
        """The fields of :class:`ModelConfig` that this run sets."""
        values = {f.name: getattr(self, f.name, None) for f in dataclasses.fields(ModelConfig)}
        return {name: value for name, value in values.items() if value is not None}
