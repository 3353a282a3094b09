"""Checkpoints: one safetensors file, with JSON in its metadata and no pickle.

The metadata holds ``format_version``, ``model`` (the :class:`ModelConfig`), ``image_size`` and
``progress``. Tensors are the network's state under their own names; a checkpoint that training can
resume from has more under ``training/``.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ivyolo._support.files import AnyPath, write_bytes
from ivyolo.errors import InputError
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.model.input_settings import check_image_size

FORMAT_VERSION = 1
_TRAINING = "training/"


@dataclass(frozen=True)
class Checkpoint:
    model: IVYOLO
    image_size: int = 640
    progress: dict[str, Any] = field(default_factory=dict)  # the epochs so far, and their scores
    training_state: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: AnyPath) -> None:
        """Write atomically: if this fails, whatever was at ``path`` is still there."""
        extras = {_TRAINING + name: value for name, value in self.training_state.items()}
        tensors = {
            name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in (self.model.state_dict() | extras).items()
        }
        values = {
            "format_version": FORMAT_VERSION,
            "model": dataclasses.asdict(self.model.config),
            "image_size": self.image_size,
            "progress": self.progress,
        }
        metadata = {name: json.dumps(value) for name, value in values.items()}
        write_bytes(path, safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: AnyPath) -> "Checkpoint":
        """Read onto the CPU, with the network in evaluation mode."""
        if not Path(path).is_file():
            raise InputError(f"{path}: no such file")
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                _check_version(path, metadata.get("format_version"))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path}: not a checkpoint, or a damaged one ({error})") from None

        extras = [name for name in tensors if name.startswith(_TRAINING)]
        state = {name.removeprefix(_TRAINING): tensors.pop(name) for name in extras}
        try:
            with torch.random.fork_rng(devices=[]):
                model = IVYOLO(ModelConfig(**json.loads(metadata["model"])))
            model.load_state_dict(tensors)
            image_size = check_image_size(json.loads(metadata["image_size"]))
            return cls(model.eval(), image_size, json.loads(metadata["progress"]), state)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{path}: a damaged checkpoint ({cause})") from None


def _check_version(path: AnyPath, version: str | None) -> None:
    if version is None:
        raise InputError(f"{path}: a safetensors file, but not an ivyolo checkpoint")
    if version != str(FORMAT_VERSION):
        raise InputError(
            f"{path}: checkpoint format {version}, but ivyolo reads {FORMAT_VERSION}; upgrade it"
        )
