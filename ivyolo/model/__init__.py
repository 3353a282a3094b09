"""The IV-YOLO network."""

from ivyolo.model.config import ModelConfig
from ivyolo.model.head import Predictions
from ivyolo.model.network import IVYOLO

__all__ = ["IVYOLO", "ModelConfig", "Predictions"]
