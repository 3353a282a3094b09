"""Scoring detections against labels."""

from ivyolo.data.tables import GroundTruth, PredictionTable
from ivyolo.evaluation.protocols import PROTOCOLS, score
from ivyolo.evaluation.scores import Scores

__all__ = ["PROTOCOLS", "GroundTruth", "PredictionTable", "Scores", "score"]
