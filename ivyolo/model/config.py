"""The settings that define a network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ivyolo.errors import InputError


class ScaleSpec(NamedTuple):
    """The widths and depths that a scale stands for."""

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
STRIDES = (4, 8, 16, 32)  # of P2 to P5
DEFAULT_BINS = 16
MAX_BINS = 384  # enough for the diagonal of the largest image
RECOMMENDED_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"


@dataclass(frozen=True)
class ModelConfig:
    """Everything that is needed to build a network. A checkpoint stores it.

    Attributes:
        names: The class names, in the order of the class logits.
        scale: ``n``, ``s`` or ``m``.
        rotated: Whether boxes have an angle.
        bi_fusion: If false, the two cameras' maps are added instead.
        shuffle_spp: If false, the pooling block has no shuffle attention.
        p2: If false, the neck and the heads stop at stride 8.
        cameras: With ``visible`` or ``infrared``, there is one branch and the other image is
            ignored.
        backbone: The timm architecture of each branch, or None for the paper's.
        bins: The DFL bins for each side of a box (YOLO's ``reg_max``). See ``longest_box``.
    """

    names: Sequence[str]
    scale: str = "n"
    rotated: bool = False
    bi_fusion: bool = True
    shuffle_spp: bool = True
    p2: bool = True
    cameras: str = "both"
    backbone: str | None = None
    bins: int = DEFAULT_BINS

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
        if not isinstance(self.bins, int) or not 2 <= self.bins <= MAX_BINS:
            raise InputError(f"bins must be from 2 to {MAX_BINS}, not {self.bins!r}")

    @property
    def size(self) -> ScaleSpec:
        """The widths and depths of ``scale``."""
        return SCALES[self.scale]

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each head, finest first."""
        return STRIDES if self.p2 else STRIDES[1:]

    @property
    def longest_box(self) -> int:
        """The longest side, in the network's pixels, of a box that the heads can express."""
        return 2 * (self.bins - 1) * STRIDES[-1]


def bins_for(longest_box: float) -> int:
    """The DFL bins that are needed to learn boxes with sides of up to ``longest_box`` pixels."""
    if longest_box <= 2 * (DEFAULT_BINS - 2) * STRIDES[-1]:
        return DEFAULT_BINS  # the anchor nearest the box's centre reaches all its sides
    # Any anchor inside a box may be assigned to it, so each should reach the far side.
    needed = math.ceil(longest_box / STRIDES[-1]) + 1
    # A multiple of 4 makes the logits of the four sides a multiple of 16 channels.
    return 4 * math.ceil(needed / 4)
