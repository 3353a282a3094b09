"""The learning rate and the momentum in the course of a run."""

from collections.abc import Sequence

from ivyolo.training.config import Recipe
from ivyolo.training.history import Row

MOMENTUM = 0.9
_WARMUP_MOMENTUM = 0.8
_FEWEST_WARMUP_STEPS = 30
_FINAL_SHARE = 0.01  # of the peak rate

_RATE_FOR_POOR_WEIGHTS = 0.014
_RATE_FOR_GOOD_WEIGHTS = 0.0005
_GOOD_MAP50 = 40


def peak_rate(recipe: Recipe, history: Sequence[Row]) -> float:
    """The recipe's learning rate or, if it has none, one that suits the score of epoch 0.

    Weights that already work on the data are harmed by a high rate, while those from other scenes
    or classes learn next to nothing at a low one.
    """
    if recipe.learning_rate is not None:
        return recipe.learning_rate
    if not history or history[0]["epoch"] != 0:
        return _RATE_FOR_POOR_WEIGHTS
    score = history[0]["mAP50"]
    goodness = 1.0 if score is None else min(1.0, score / _GOOD_MAP50)
    return _RATE_FOR_POOR_WEIGHTS ** (1 - goodness) * _RATE_FOR_GOOD_WEIGHTS**goodness


def schedule(recipe: Recipe, step: int, steps_per_epoch: int, epochs: int) -> tuple[float, float]:
    """A step's share of the peak rate, and its momentum. Warm-up is at most a tenth of the run."""
    total_steps = steps_per_epoch * epochs
    warmup_steps = 0.0
    if recipe.warmup_epochs:
        wanted = max(recipe.warmup_epochs * steps_per_epoch, _FEWEST_WARMUP_STEPS)
        warmup_steps = min(wanted, total_steps / 10)
    warmed = min(1.0, (step + 1) / max(warmup_steps, 1))
    remaining = min(1.0, (1 - step / total_steps) / max(1 - recipe.hold, 1e-9))
    share = warmed * (_FINAL_SHARE + (1 - _FINAL_SHARE) * remaining)
    return share, MOMENTUM - (MOMENTUM - _WARMUP_MOMENTUM) * (1 - warmed)
