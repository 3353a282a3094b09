"""Migrations of what a run of format 1 wrote, so that an unfinished one can resume."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ivyolo.model import IVYOLO
from ivyolo.training.config import Recipe

_NETWORK_SETTINGS = ("scale", "bi_fusion", "shuffle_spp", "p2", "cameras")


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The content of ``settings.json``, in today's form."""
    if "tile" in settings:  # which format 1 lacks
        return settings
    migrated = settings | {"recipe": settings["recipe"] | {"rare_threshold": 0.0}}
    if settings["weights"] is not None:  # it stored defaults here, and used the weights' values
        migrated |= dict.fromkeys(_NETWORK_SETTINGS)
    return migrated


def migrate_state(state: dict[str, Tensor], model: IVYOLO, recipe: Recipe) -> dict[str, Tensor]:
    """A checkpoint's ``training_state`` by name, as :meth:`TrainStep.load_state` takes it.

    Format 1 has three flat tensors. ``state`` holds the hidden convolutions sorted by shape, the
    other weights, the vectors, and then the running statistics. ``momentum`` has the same order
    without the statistics, and ``variance`` also leaves out whatever Muon trains.
    """
    if "state" not in state:
        return state
    hidden, matrices, vectors = {}, {}, {}
    for name, parameter in model.named_parameters():
        if name.endswith("conv.weight") and ".stem." not in name:
            hidden[name] = parameter
        elif parameter.dim() > 1:
            matrices[name] = parameter
        else:
            vectors[name] = parameter
    hidden = dict(sorted(hidden.items(), key=lambda item: (len(item[1]), item[1][0].numel())))
    parameters = hidden | matrices | vectors
    statistics = {name: b for name, b in model.named_buffers() if b.is_floating_point()}
    with_adamw = matrices | vectors if recipe.optimizer == "muon" else parameters

    weights = model.state_dict() | _unflatten(state["state"], parameters | statistics)
    migrated = {f"weights/network.{name}": tensor for name, tensor in weights.items()}
    variances = _unflatten(state["variance"], with_adamw)
    for name, momentum in _unflatten(state["momentum"], parameters).items():
        own = {"momentum_buffer": momentum}
        if name in with_adamw:
            own = {"exp_avg": momentum, "exp_avg_sq": variances[name], "step": state["steps"]}
        migrated |= {f"optimizer/network.{name}/{key}": value for key, value in own.items()}
    unchanged = {name: state[name] for name in ("steps", "failures", "loss_scale")}
    return migrated | unchanged | {"steps_at_loss_scale": torch.tensor(0)}


def _unflatten(flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convolutions were stored channels-last."""
    parts = flat.split([tensor.numel() for tensor in like.values()])
    tensors = {}
    for (name, tensor), part in zip(like.items(), parts, strict=True):
        if tensor.dim() == 4:
            outputs, inputs, height, width = tensor.shape
            tensors[name] = part.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
        else:
            tensors[name] = part.view(tensor.shape)
    return tensors
