"""The network that a run starts from: random, with a pretrained backbone, or from a checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from ivyolo.data.dataset import PairedDataset
from ivyolo.errors import InputError
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.model.checkpoint import StoredCheckpoint, read_checkpoint
from ivyolo.model.config import bins_for
from ivyolo.model.network import OwnModel, build_model
from ivyolo.model.pretrained import architecture_of, copy_pretrained, fetch_backbone
from ivyolo.training.config import TrainConfig
from ivyolo.training.transfer import transfer

log = logging.getLogger(__name__)


def first_model(
    config: TrainConfig,
    dataset: PairedDataset,
    *,
    longest_box: float = 0,
    model: OwnModel | None = None,
) -> IVYOLO:
    """The network before the first step, built or filled as ``config`` says.

    ``longest_box`` is the longest side of any training box, in the network's pixels. ``model`` is
    the user's own network, or a function that builds it.
    """
    settings = config.network_settings()
    backbone_name = settings.pop("backbone", None)
    start = None if config.weights is None else read_checkpoint(config.weights)
    pretrained = None
    if start is not None:
        _check_start(config, start, model)
    elif backbone_name is not None:
        with torch.random.fork_rng(devices=[]):
            pretrained = fetch_backbone(backbone_name)
        settings["backbone"] = architecture_of(pretrained)

    if isinstance(model, IVYOLO):
        base = model.config
        _check_boxes_fit(base, longest_box, config.image_size)
    else:
        base = ModelConfig(dataset.names) if start is None else start.config
        settings["bins"] = max(base.bins, bins_for(longest_box))
    wanted = replace(base, names=dataset.names, rotated=dataset.rotated, **settings)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        network = build_model(wanted, model)
    if pretrained is not None:
        copy_pretrained(pretrained, network)
        log.info("The backbone starts from the weights of %s", backbone_name)
    if start is not None:
        log.info("Loaded from %s: %s", config.weights, transfer(start, network))
    return network


def _check_start(config: TrainConfig, start: StoredCheckpoint, model: OwnModel | None) -> None:
    """Refuse settings that contradict the weights. Only the cameras may change."""
    if start.own_parts and model is None:
        raise InputError(f"{config.weights}: {start.missing_code()}")
    for name, value in config.network_settings().items():
        stored = getattr(start.config, name)
        if name == "backbone":
            value = Path(value).name.partition(".")[0]  # "timm/resnet18.a1_in1k" is a resnet18
        if name != "cameras" and value != stored:
            raise InputError(f"{config.weights}: has {name} {stored}, which cannot become {value}")


def _check_boxes_fit(network: ModelConfig, longest_box: float, image_size: int) -> None:
    if longest_box > network.longest_box:
        fitting_size = int(image_size * network.longest_box / longest_box)
        raise InputError(
            f"at image_size {image_size} a box is {longest_box:.0f} pixels long, and the model's"
            f" heads reach {network.longest_box}; use an image_size of at most {fitting_size}, or"
            f" build it with ModelConfig(bins={bins_for(longest_box)})"
        )
