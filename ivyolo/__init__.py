"""Fused PyTorch kernels, and IV-YOLO: a light detector for visible and infrared pairs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ivyolo.errors import InputError
    from ivyolo.evaluation.evaluator import evaluate
    from ivyolo.inference.detections import Detection, Detections
    from ivyolo.inference.detector import Detector
    from ivyolo.model import IVYOLO, ModelConfig
    from ivyolo.training.config import Recipe, TrainConfig
    from ivyolo.training.loop import train

__version__ = "0.2.0"

__all__ = [
    "IVYOLO",
    "Detection",
    "Detections",
    "Detector",
    "InputError",
    "ModelConfig",
    "Recipe",
    "TrainConfig",
    "evaluate",
    "train",
]

# Names load on first use, so that the command line and the ops do not pay for the rest.
_HOMES = {
    "IVYOLO": "model",
    "Detection": "inference.detections",
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "InputError": "errors",
    "ModelConfig": "model",
    "Recipe": "training.config",
    "TrainConfig": "training.config",
    "evaluate": "evaluation.evaluator",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ivyolo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ivyolo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
