"""The whole network: backbone, neck and heads."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ivyolo._support.files import AnyPath
from ivyolo.errors import InputError
from ivyolo.model.backbone import FusionFactory, PairBackbone, SingleBackbone
from ivyolo.model.blocks import C2f
from ivyolo.model.config import STRIDES, ModelConfig
from ivyolo.model.head import Head, Predictions, by_anchor
from ivyolo.model.mobilenet import MobileNetBranch
from ivyolo.model.pretrained import TimmBranch
from ivyolo.ops import Conv, ShuffleSPP
from ivyolo.ops.anchors import anchor_points


class Neck(nn.Module):
    """Shuffle-SPP on the coarsest map, then PANet's top-down and bottom-up paths."""

    def __init__(self, widths: Sequence[int], config: ModelConfig) -> None:
        super().__init__()
        depth = config.size.neck_depth
        steps = list(pairwise(widths))
        self.pool = ShuffleSPP(widths[-1], widths[-1])
        if not config.shuffle_spp:
            self.pool.add_module("attention", nn.Identity())
        self.top_down = nn.ModuleList(
            C2f(coarse + fine, fine, depth, residual=False) for fine, coarse in steps
        )
        self.shrink = nn.ModuleList(Conv(fine, fine, 3, 2) for fine, _ in steps)
        self.bottom_up = nn.ModuleList(
            C2f(fine + coarse, coarse, depth, residual=False) for fine, coarse in steps
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        maps = [*maps[:-1], self.pool(maps[-1])]
        for level in reversed(range(len(self.top_down))):
            maps[level] = self.top_down[level](maps[level], coarse=maps[level + 1])
        for level, merge in enumerate(self.bottom_up):
            maps[level + 1] = merge(self.shrink[level](maps[level]), maps[level + 1])
        return maps


class IVYOLO(nn.Module):
    """The detector's network, with random weights.

    Takes ``visible`` ``[N, 3, H, W]`` and ``infrared`` ``[N, 1, H, W]`` in 0..1, with H and W
    multiples of 32, and returns :class:`Predictions` whether it is training or not.

    Args:
        config: The classes and the network's settings.
        fusion: Your own fusion block. ``fusion(C)`` makes a module that takes a visible and an
            infrared map, each ``[N, C, H, W]``, and returns one such map.
        backbone: Your own backbone. It takes the two images and returns the four maps at strides
            4, 8, 16 and 32. Its ``widths`` lists their channels; the last is a multiple of 16.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        fusion: FusionFactory | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if fusion is not None and (backbone is not None or config.cameras != "both"):
            raise ValueError("fusion is for the built-in backbone with both cameras")
        if backbone is None:
            is_pair = config.cameras == "both"
            backbone = PairBackbone(config, fusion) if is_pair else SingleBackbone(config)
        widths = getattr(backbone, "widths", ())
        if len(widths) != len(STRIDES):
            raise ValueError(f"backbone.widths must list the channels at strides {STRIDES}")
        widths = widths[-len(config.strides) :]

        self.config = config
        self.backbone: Any = backbone
        self.neck = Neck(widths, config)
        self.heads = nn.ModuleList(
            Head(width, stride, config)
            for width, stride in zip(widths, config.strides, strict=True)
        )

    @classmethod
    def load(cls, path: AnyPath, model: "OwnModel | None" = None) -> "IVYOLO":
        """The network of a checkpoint, on the CPU and in evaluation mode.

        A checkpoint holds no code. For a network with parts of your own, ``model`` is that network
        built again, or a function that builds it from a :class:`ModelConfig`. A subclass whose
        constructor takes only the config can call its own ``load``.
        """
        from ivyolo.model.checkpoint import Checkpoint  # which imports this module

        if model is None and cls is not IVYOLO:
            model = cls
        return Checkpoint.load(path, model).model

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """The parameters that start from timm's weights, and learn at a lower rate."""
        parameters: list[nn.Parameter] = []
        for module in self.modules():
            if isinstance(module, MobileNetBranch):
                parameters += module.parameters()
            elif isinstance(module, TimmBranch):
                parameters += module.body.parameters()
        return parameters

    def features(self, visible: Tensor, infrared: Tensor) -> list[Tensor]:
        """The map that each head reads, finest first."""
        _check_pair(visible, infrared)
        return self.neck(self.backbone(visible, infrared)[-len(self.heads) :])

    def forward(self, visible: Tensor, infrared: Tensor) -> Predictions:
        maps = self.features(visible, infrared)
        logits = [head(maps[level]) for level, head in enumerate(self.heads)]
        return Predictions(
            class_logits=by_anchor([classes for classes, _ in logits]),
            box_logits=by_anchor([box for _, box in logits]),
            anchors=anchor_points(visible.shape[2:], self.config.strides, visible.device),
        )


# A network with parts of the user's own, or a function that builds one.
OwnModel = IVYOLO | Callable[[ModelConfig], IVYOLO]


def build_model(config: ModelConfig, model: OwnModel | None = None) -> IVYOLO:
    """The built-in network for ``config``, or the user's ``model``, which must agree with it."""
    if model is None:
        return IVYOLO(config)
    network = model if isinstance(model, nn.Module) else model(config)
    if not isinstance(network, IVYOLO):
        raise InputError(
            f"model must be an IVYOLO or a subclass of it, not a {type(network).__name__}; pass"
            " your own parts as IVYOLO(config, fusion=...) or IVYOLO(config, backbone=...)"
        )
    if type(network).forward is not IVYOLO.forward:
        raise InputError("model overrides forward, which the Detector skips; override features")
    for name, needed in vars(config).items():
        actual = getattr(network.config, name)
        if actual != needed:
            raise InputError(f"model was built with {name} {actual}, but {needed} is needed")
    return network


def _check_pair(visible: Tensor, infrared: Tensor) -> None:
    shape = visible.shape
    multiple = STRIDES[-1]
    if len(shape) != 4 or shape[1] != 3 or shape[2] % multiple or shape[3] % multiple:
        raise ValueError(
            f"visible has shape {list(shape)}, but must have [N, 3, H, W] with H and W multiples of"
            f" {multiple}"
        )
    expected = (shape[0], 1, shape[2], shape[3])
    if infrared.shape != expected:
        raise ValueError(
            f"infrared has shape {list(infrared.shape)}, but must have {list(expected)}"
        )
