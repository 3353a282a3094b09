"""What a Detector needs to know about its weights, from a checkpoint or an exported file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import InputSettings, check_image_size

_LONGEST_BOX_OF_OLD_FILES = 960


@dataclass(frozen=True)
class WeightsInfo:
    """The fields mean what they do in :class:`ModelConfig` and :class:`Checkpoint`."""

    names: Sequence[str]
    rotated: bool
    image_size: int
    cameras: str = "both"
    input_settings: InputSettings = field(default_factory=InputSettings)
    source_size: tuple[int, int] | None = None
    trained_on: dict[str, Any] | None = None
    longest_box: int = _LONGEST_BOX_OF_OLD_FILES

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "WeightsInfo":
        """The information that ``checkpoint`` holds."""
        config = checkpoint.model.config
        return cls(
            names=config.names,
            rotated=config.rotated,
            image_size=checkpoint.image_size,
            cameras=config.cameras,
            input_settings=checkpoint.input_settings,
            source_size=checkpoint.source_size,
            trained_on=checkpoint.trained_on,
            longest_box=config.longest_box,
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values, for an ONNX file's metadata."""
        return vars(self) | {"input_settings": self.input_settings.to_json()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "WeightsInfo":
        """The inverse of ``to_json``. The oldest files have the first three fields alone."""
        source_size = values.get("source_size")
        return cls(
            names=values["names"],
            rotated=values["rotated"],
            image_size=check_image_size(values["image_size"]),
            cameras=values.get("cameras", "both"),
            input_settings=InputSettings.from_json(values.get("input_settings", {})),
            source_size=None if source_size is None else tuple(source_size),
            trained_on=values.get("trained_on"),
            longest_box=values.get("longest_box", _LONGEST_BOX_OF_OLD_FILES),
        )
