"""Rewriting the layers of a network for inference."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.ops import reference
from ivyolo.ops._tensors import acc_dtype
from ivyolo.ops.conv import Conv
from ivyolo.ops.cross import BiFusion
from ivyolo.ops.folded_conv import FoldedConv, has_conv_kernel


def _without_norm(block: Conv) -> tuple[Tensor, Tensor]:
    block.to(acc_dtype(block.conv.weight))
    folded = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
    assert folded.bias is not None
    return folded.weight.detach(), folded.bias.detach()


class FoldedBiFusion(nn.Module):
    """Bi-Fusion as two convolutions. Its blends are linear, so they move into their weights."""

    def __init__(self, layer: BiFusion, dtype: torch.dtype) -> None:
        super().__init__()
        # Blending unit vectors gives each input's share in each blend.
        visible, infrared, top_down = torch.eye(3, device=layer.weights.device)
        settings = layer.weights, layer.eps
        down = reference.weighted_fusion((visible, infrared), *settings)[:2]
        brackets = reference.cross_fusion(visible, infrared, top_down, *settings)

        def spread(block: Conv, shares: Tensor) -> tuple[Tensor, Tensor]:
            weight, bias = _without_norm(block)
            return torch.cat([share * weight for share in shares], dim=1).to(dtype), bias

        self.top_down = FoldedConv(*spread(layer.top_down, down), stride=1)
        weights, biases = zip(*map(spread, (layer.visible, layer.infrared), brackets), strict=True)
        self.both = FoldedConv(torch.cat(weights), torch.cat(biases), stride=1)

    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        return self.both(visible, infrared, self.top_down(visible, infrared))


def fold(network: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """A copy of ``network`` for inference, with each :class:`Conv` and :class:`BiFusion` rewritten.

    Batch norm and the blends move into the convolutions' weights, and each convolution becomes one
    kernel. Those layers then take maps of ``dtype`` (by default their own), give channels-last
    ones, and have no gradient. Move ``network`` to its device first, as the copy cannot be moved.
    """
    return fold_in_place(copy.deepcopy(network), dtype)


def fold_in_place(network: nn.Module, dtype: torch.dtype | None) -> Any:
    """As :func:`fold`, for a caller that already has its own copy."""

    def rewritten(layer: nn.Module) -> nn.Module:
        if type(layer) is Conv:
            own = dtype or layer.conv.weight.dtype
            weight, bias = _without_norm(layer)
            return FoldedConv(weight.to(own), bias, layer.conv.stride[0])
        if type(layer) is BiFusion and has_conv_kernel(like := layer.weights.to(dtype)):
            return FoldedBiFusion(layer, like.dtype)
        for name, child in list(layer.named_children()):
            layer.add_module(name, rewritten(child))
        return layer

    return rewritten(network.eval().requires_grad_(False))
