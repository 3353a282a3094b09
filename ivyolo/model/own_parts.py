"""Telling a network with the user's own parts from the built-in one.

Weights alone cannot: a block without parameters can be swapped and leave every tensor as it was.
"""

import dataclasses
import functools
import json
from typing import NamedTuple

import torch
from torch import nn

from ivyolo.model.config import ModelConfig
from ivyolo.model.network import IVYOLO


class _Outline(NamedTuple):
    """What decides a module's result, apart from the values of its tensors."""

    kind: type
    settings: str
    shapes: dict[str, torch.Size]
    children: list[str]


def own_parts(model: IVYOLO) -> list[str]:
    """The class names of the modules that differ from those of ``IVYOLO(model.config)``."""
    built_in = _built_in_outlines(json.dumps(dataclasses.asdict(model.config)))
    differing = {
        outline.kind for name, outline in _outlines(model).items() if outline != built_in.get(name)
    }
    # The user's own classes say most. Without any, a standard layer was changed or added.
    foreign = {kind for kind in differing if not kind.__module__.startswith(("torch.", "ivyolo."))}
    return sorted(kind.__name__ for kind in foreign or differing)


@functools.lru_cache(maxsize=4)  # training saves every epoch
def _built_in_outlines(config_json: str) -> dict[str, _Outline]:
    with torch.random.fork_rng(devices=[]):
        return _outlines(IVYOLO(ModelConfig(**json.loads(config_json))))


def _outlines(model: nn.Module) -> dict[str, _Outline]:
    outlines = {}
    for name, module in model.named_modules():
        # Batch norm also prints its momentum, which matters only in training.
        settings = str(module.eps) if isinstance(module, nn.BatchNorm2d) else module.extra_repr()
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        outlines[name] = _Outline(
            kind=type(module),
            settings=settings,
            shapes={tensor_name: tensor.shape for tensor_name, tensor in tensors},
            children=[child_name for child_name, _ in module.named_children()],
        )
    return outlines
