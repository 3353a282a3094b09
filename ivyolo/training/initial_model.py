"""The network that a run starts from: a new one, or one taken from a checkpoint."""

import logging
from dataclasses import replace

import torch

from ivyolo.data.dataset import PairedDataset, class_key
from ivyolo.errors import InputError
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.training.config import TrainConfig

log = logging.getLogger(__name__)


def first_model(config: TrainConfig, dataset: PairedDataset) -> IVYOLO:
    shape = config.network_settings()
    wanted = ModelConfig(dataset.names, rotated=dataset.rotated, **shape)
    source = None if config.weights is None else Checkpoint.load(config.weights).model
    if source is not None:
        for name, value in shape.items():
            if value != (theirs := getattr(source.config, name)):
                raise InputError(
                    f"{config.weights}: has {name} {theirs}, which cannot become {value}"
                )
        wanted = replace(source.config, names=dataset.names, rotated=dataset.rotated)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = IVYOLO(wanted)
    if source is not None:
        log.info("Loaded from %s: %s", config.weights, transfer(source, model))
    return model


@torch.no_grad()
def transfer(source: IVYOLO, target: IVYOLO) -> str:
    """Copy all that carries over between two networks of one shape, and say what that was."""
    known = {class_key(name): row for row, name in enumerate(source.config.names)}
    names = target.config.names
    rows = {row: known[class_key(n)] for row, n in enumerate(names) if class_key(n) in known}
    theirs = source.state_dict()
    for name, tensor in target.state_dict().items():
        layer = name.split(".")[-2]
        if layer == "classes":
            tensor[list(rows)] = theirs[name][list(rows.values())]
        elif layer == "box":  # the angle is its last row
            shared = min(len(tensor), len(theirs[name]))
            tensor[:shared] = theirs[name][:shared]
        else:
            tensor.copy_(theirs[name])

    said = "the backbone, the neck and the heads"
    if rows:
        said += f", with the classes {', '.join(names[row] for row in rows)}"
    if new := [name for row, name in enumerate(names) if row not in rows]:
        said += f"; new classes: {', '.join(new)}"
    if source.config.rotated != target.config.rotated:
        said += "; the angle output is " + ("new" if target.config.rotated else "dropped")
    return said
