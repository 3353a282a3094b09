"""Branches from timm, and their pretrained weights. Only :func:`fetch_backbone` downloads."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.errors import InputError, require_packages
from ivyolo.model.config import STRIDES, ScaleSpec
from ivyolo.model.mobilenet import ConvNorm, MobileNetBranch
from ivyolo.ops import Conv

_CHANNEL_MULTIPLE = 16  # which shuffle attention needs, and the kernels run fastest on


class TimmBranch(nn.Module):
    """One camera's maps at P2 to P5, from a timm architecture. Its weights start at random.

    A map that is wider than the scale's, or not a multiple of 16, passes through a 1 x 1 Conv.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: str, size: ScaleSpec) -> None:
        super().__init__()
        self.body = _feature_extractor(architecture)
        self.register_buffer("mean", torch.zeros(3, 1, 1))
        self.register_buffer("std", torch.ones(3, 1, 1))

        strides = self.body.feature_info.reduction()
        if not set(STRIDES) <= set(strides):
            raise InputError(
                f"backbone {architecture} has maps at strides {sorted(set(strides))}, but the"
                f" neck needs {list(STRIDES)}; choose a convolutional one"
            )
        last_at_stride = {stride: index for index, stride in enumerate(strides)}
        self.indices = [last_at_stride[stride] for stride in STRIDES]

        self.projections = nn.ModuleList()
        self.widths: list[int] = []
        for index, widest in zip(self.indices, size.widths[1:], strict=True):
            channels = self.body.feature_info.channels()[index]
            fits = channels <= widest and channels % _CHANNEL_MULTIPLE == 0
            self.projections.append(nn.Identity() if fits else Conv(channels, widest))
            self.widths.append(channels if fits else widest)

    def forward(self, image: Tensor) -> list[Tensor]:
        # Broadcasting turns the infrared image into a grey one of three channels.
        maps = self.body(((image - self.mean) / self.std).to(image.dtype))
        return [
            project(maps[index])
            for index, project in zip(self.indices, self.projections, strict=True)
        ]


def _feature_extractor(architecture: str) -> Any:
    require_packages("timm")
    import timm

    # The name may come from a checkpoint, and timm would download for one such as "hf-hub:...".
    if not re.fullmatch(r"\w+", architecture) or not timm.is_model(architecture):
        raise InputError(f"backbone {architecture!r} is no architecture of timm {timm.__version__}")
    try:
        extractor = timm.create_model(architecture, pretrained=False, features_only=True)
    except RuntimeError as error:
        raise InputError(f"backbone {architecture} gives no feature maps ({error})") from None
    if extractor.pretrained_cfg.get("fixed_input_size"):
        raise InputError(
            f"backbone {architecture} takes images of one size only; choose a convolutional one"
        )
    return extractor


def fetch_backbone(name: str) -> Any:
    """timm's feature extractor for ``name``, with its pretrained weights.

    ``name`` is a timm name (``resnet18.a1_in1k``), a hub name (``timm/resnet18.a1_in1k``), or a
    folder with ``config.json`` and ``model.safetensors``. The first two are downloaded, once.
    """
    require_packages("timm")
    import timm

    if Path(name).is_dir():
        source = f"local-dir:{name}"
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        source = f"hf-hub:{name}"
    elif "/" in name and ":" not in name:
        raise InputError(f"backbone {name}: no such folder")
    else:
        source = name
    timm_log = logging.getLogger("timm.models._builder")
    timm_log.addFilter(_is_not_about_the_classifier)
    try:
        return timm.create_model(source, pretrained=True, features_only=True)
    except Exception as error:  # timm, the hub's client and safetensors share no base class
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"backbone {name}: cannot be loaded ({cause})") from None
    finally:
        timm_log.removeFilter(_is_not_about_the_classifier)


def _is_not_about_the_classifier(record: logging.LogRecord) -> bool:
    """timm warns that the classifier's weights go unused, which is intended here."""
    return not record.getMessage().startswith("Unexpected keys")


def architecture_of(source: Any) -> str:
    """The value of ``ModelConfig.backbone`` for what :func:`fetch_backbone` returned."""
    return source.pretrained_cfg["architecture"]


@torch.no_grad()
def copy_pretrained(source: Any, model: nn.Module) -> None:
    """Give each branch of ``model`` the weights that :func:`fetch_backbone` returned."""
    mean = torch.tensor(source.pretrained_cfg["mean"]).view(-1, 1, 1)
    std = torch.tensor(source.pretrained_cfg["std"]).view(-1, 1, 1)
    branches = [part for part in model.modules() if isinstance(part, TimmBranch | MobileNetBranch)]
    if not branches:
        raise InputError("the model has a backbone of its own, so it cannot take one from timm")
    try:
        for branch in branches:
            if isinstance(branch, MobileNetBranch):
                _copy_mobilenet(source, branch, mean, std)
            else:
                branch.body.load_state_dict(source.state_dict())
                branch.mean.copy_(mean)
                branch.std.copy_(std)
    except RuntimeError:
        raise InputError(
            f"the backbone's weights do not fit timm's standard {architecture_of(source)}"
        ) from None


def _copy_mobilenet(source: Any, branch: MobileNetBranch, mean: Tensor, std: Tensor) -> None:
    layers = [layer for layer in branch.modules() if isinstance(layer, ConvNorm)]
    convs = [layer for layer in source.modules() if isinstance(layer, nn.Conv2d)]
    norms = [layer for layer in source.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer, conv, norm in zip(layers, convs, norms, strict=False):  # timm has one layer more
        layer.norm.load_state_dict(norm.state_dict())
        weight = conv.weight
        if layer is branch.stem:
            # The images arrive in 0..1, so timm's normalisation is folded into the first layer.
            weight = weight / std
            assert layer.norm.running_mean is not None
            layer.norm.running_mean += (weight * mean).sum((1, 2, 3))
            if layer.conv.in_channels == 1:
                weight = weight.sum(1, keepdim=True)
        layer.conv.load_state_dict({"weight": weight})
