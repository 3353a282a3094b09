"""What defines a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ivyolo.errors import InputError


class ScaleSpec(NamedTuple):
    widths: tuple[int, int, int, int, int]  # channels at P1 to P5
    depths: tuple[int, int, int, int]  # bottlenecks at P2 to P5
    neck_depth: int
    head_width: int


SCALES = {
    "n": ScaleSpec((16, 32, 64, 96, 160), (1, 2, 2, 1), 1, 32),
    "s": ScaleSpec((16, 32, 64, 128, 256), (1, 2, 2, 1), 1, 48),
    "m": ScaleSpec((32, 64, 128, 256, 384), (2, 3, 3, 2), 2, 64),
}
CAMERA_CHOICES = ("both", "visible", "infrared")


@dataclass(frozen=True)
class ModelConfig:
    """The classes, the size and the kind of box, then the switches of the paper's ablations.

    Without ``bi_fusion`` the cameras' maps are added. Without ``shuffle_spp`` the pooling block has
    no attention. Without ``p2`` the neck and the heads stop at stride 8. With ``cameras`` set to
    one of the two, the network has one branch and ignores the other image.
    """

    names: Sequence[str]
    scale: str = "n"
    rotated: bool = False
    bi_fusion: bool = True
    shuffle_spp: bool = True
    p2: bool = True
    cameras: str = "both"

    def __post_init__(self) -> None:
        names = self.names
        if isinstance(names, str) or not names or not all(isinstance(n, str) for n in names):
            raise InputError(f"names must be a list of one or more strings, not {names!r}")
        object.__setattr__(self, "names", list(names))
        if self.scale not in SCALES:
            raise InputError(f"scale must be one of {', '.join(SCALES)}, not {self.scale!r}")
        if self.cameras not in CAMERA_CHOICES:
            raise InputError(
                f"cameras must be one of {', '.join(CAMERA_CHOICES)}, not {self.cameras!r}"
            )

    @property
    def size(self) -> ScaleSpec:
        return SCALES[self.scale]

    @property
    def strides(self) -> tuple[int, ...]:
        return (4, 8, 16, 32) if self.p2 else (8, 16, 32)
