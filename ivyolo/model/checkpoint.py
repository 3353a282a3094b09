"""Checkpoints: one safetensors file, with JSON in its metadata and no pickle.

Tensors are the network's state under their own names. A checkpoint that training can resume from
has more under ``training/``. docs/models.md lists the metadata.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ivyolo._support.files import AnyPath, write_bytes
from ivyolo.errors import InputError
from ivyolo.model import integrity
from ivyolo.model.config import ModelConfig
from ivyolo.model.input_settings import InputSettings, check_image_size
from ivyolo.model.network import IVYOLO, OwnModel, build_model
from ivyolo.model.own_parts import own_parts

FORMAT_VERSION = 2
_TRAINING = "training/"


@dataclass(frozen=True)
class Checkpoint:
    """A network, and all that is stored with it.

    Attributes:
        image_size: The long side, in pixels, at which it was trained.
        progress: The epochs so far, and their scores.
        training_state: What resuming needs besides the weights.
        input_settings: The thermal levels and the homography of the training images.
        trained_on: The frames and the split of the run, in the JSON form that ``data`` defines.
        source_size: The typical (width, height) of the training images, before they were resized.
        activation_ranges: The lowest and highest value of each map, for int8.
    """

    model: IVYOLO
    image_size: int = 640
    progress: dict[str, Any] = field(default_factory=dict)
    training_state: dict[str, Tensor] = field(default_factory=dict)
    input_settings: InputSettings = field(default_factory=InputSettings)
    trained_on: dict[str, Any] | None = None
    source_size: tuple[int, int] | None = None
    activation_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def save(self, path: AnyPath, half: bool = False) -> None:
        """Write atomically: if this fails, whatever was at ``path`` is still there.

        ``half`` stores the convolutions' weights as float16, which about halves the file.
        """
        tensors = {
            name: tensor.half()
            if half and tensor.dim() == 4 and tensor.is_floating_point()
            else tensor
            for name, tensor in self.model.state_dict().items()
        }
        tensors |= {_TRAINING + name: tensor for name, tensor in self.training_state.items()}
        tensors = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        values = {
            "format_version": FORMAT_VERSION,
            "model": dataclasses.asdict(self.model.config),
            "own_parts": own_parts(self.model),
            "image_size": self.image_size,
            "progress": self.progress,
            "input_settings": self.input_settings.to_json(),
            "trained_on": self.trained_on,
            "source_size": self.source_size,
            "activation_ranges": self.activation_ranges,
        }
        metadata = {name: json.dumps(value) for name, value in values.items()}
        metadata["checksum"] = json.dumps(integrity.checksum(metadata, tensors))
        write_bytes(path, safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: AnyPath, model: OwnModel | None = None) -> "Checkpoint":
        """Read a checkpoint of any format so far onto the CPU, in evaluation mode.

        ``model`` is as for :meth:`IVYOLO.load`. Nothing is downloaded, and no stored code runs.
        """
        stored = read_checkpoint(path)
        try:
            return cls(_restore_network(stored, model), **stored.fields)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


class StoredCheckpoint(NamedTuple):
    """The content of a checkpoint, before a network is built for it."""

    config: ModelConfig
    weights: dict[str, Tensor]
    own_parts: list[str]  # the class names of the user's own modules, if there are any
    fields: dict[str, Any]  # the fields of Checkpoint other than ``model``

    def missing_code(self) -> str:
        """The message for a caller who did not pass the network that ``own_parts`` belong to."""
        return (
            f"its network has parts that are not ivyolo's ({', '.join(self.own_parts)}), and a"
            " checkpoint holds no code. Open it in Python, passing that network as model="
        )


def read_checkpoint(path: AnyPath) -> StoredCheckpoint:
    """Read, verify and migrate a checkpoint. This works whatever its network is made of."""
    metadata, tensors = _read_file(path)
    weights = {name: t for name, t in tensors.items() if not name.startswith(_TRAINING)}
    training_state = {
        name.removeprefix(_TRAINING): t for name, t in tensors.items() if name not in weights
    }
    try:
        values = _verified_values(metadata, tensors)
        if values["format_version"] == 1:
            integrity.check_not_zeroed(weights)
            values = _migrate_format_1(values)
        source_size = values["source_size"]
        ranges = values["activation_ranges"]
        fields = {
            "image_size": check_image_size(values["image_size"]),
            "progress": values["progress"],
            "training_state": training_state,
            "input_settings": InputSettings.from_json(values["input_settings"]),
            "trained_on": values["trained_on"],
            "source_size": None if source_size is None else tuple(source_size),
            "activation_ranges": {name: tuple(ranges[name]) for name in ranges},
        }
        config = ModelConfig(**values["model"])
        return StoredCheckpoint(config, weights, values["own_parts"], fields)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: a damaged checkpoint ({_one_line(error)})") from None


def _read_file(path: AnyPath) -> tuple[dict[str, str], dict[str, Tensor]]:
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("format_version")
            if version is None:
                raise InputError(f"{path}: a safetensors file, but not an ivyolo checkpoint")
            if version not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
                raise InputError(
                    f"{path}: checkpoint format {version}, but this ivyolo reads formats up to"
                    f" {FORMAT_VERSION}; upgrade ivyolo"
                )
            return metadata, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: not a checkpoint, or a damaged one ({error})") from None


def _verified_values(metadata: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The parsed metadata. Raises ValueError if the file is not as it was written."""
    if metadata["format_version"] != "1" or "checksum" in metadata:
        content = {name: text for name, text in metadata.items() if name != "checksum"}
        if metadata.get("checksum") != json.dumps(integrity.checksum(content, tensors)):
            raise ValueError("its content does not match its checksum")
    values = {name: json.loads(text) for name, text in metadata.items()}
    # A user's module may hold infinities on purpose, as an attention mask does.
    integrity.check_numbers(tensors, allow_infinity=bool(values.get("own_parts")))
    return values


def _migrate_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has the tensors of format 2, and lacks this metadata."""
    return values | {
        "model": values["model"] | {"backbone": None, "bins": 16},
        "own_parts": [],
        "input_settings": InputSettings().to_json(),
        "trained_on": None,
        "source_size": None,
        "activation_ranges": {},
    }


def _restore_network(stored: StoredCheckpoint, model: OwnModel | None) -> IVYOLO:
    with torch.random.fork_rng(devices=[]):
        network = build_model(stored.config, model)
    if stored.own_parts and (model is None or not own_parts(network)):
        raise InputError(stored.missing_code())
    try:
        network.load_state_dict(stored.weights)
    except RuntimeError as error:
        problem = "a damaged checkpoint" if model is None else "its weights do not fit the model"
        raise InputError(f"{problem} ({_one_line(error)})") from None
    return network.eval()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
