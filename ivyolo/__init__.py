"""Fused PyTorch kernels, and IV-YOLO: a light detector for visible and infrared pairs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ivyolo.detector import Detector
    from ivyolo.errors import InputError
    from ivyolo.model import IVYOLO, ModelConfig
    from ivyolo.structures import Detections
    from ivyolo.training.config import TrainConfig
    from ivyolo.training.loop import train
    from ivyolo.validation import evaluate

__all__ = [
    "IVYOLO",
    "Detections",
    "Detector",
    "InputError",
    "ModelConfig",
    "TrainConfig",
    "evaluate",
    "train",
]

# Names load on first use, so that the command line and the ops do not pay for the rest.
_HOMES = {
    "IVYOLO": "model",
    "Detections": "structures",
    "Detector": "detector",
    "InputError": "errors",
    "ModelConfig": "model",
    "TrainConfig": "training.config",
    "evaluate": "validation",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ivyolo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ivyolo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
