"""Scoring detections against labels. Nothing here runs a detector."""

from ivyolo.evaluation.protocols import PROTOCOLS, score
from ivyolo.evaluation.scores import Scores
from ivyolo.evaluation.tables import Found, Truth

__all__ = ["PROTOCOLS", "Found", "Scores", "Truth", "score"]
