"""Rewriting the layers of a network for inference."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.ops._cpu_conv import is_square_and_centred
from ivyolo.ops._hooks import has_hooks
from ivyolo.ops._tensors import acc_dtype, widened
from ivyolo.ops.bi_fusion import BiFusion
from ivyolo.ops.conv import Conv
from ivyolo.ops.conv_block import ConvSequence
from ivyolo.ops.cross import cross_fusion
from ivyolo.ops.folded_conv import FoldedConv
from ivyolo.ops.fusion import weighted_fusion


def fold(network: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """A copy of ``network`` for inference, with batch norm folded into the convolutions.

    Each :class:`Conv` becomes one kernel, and each :class:`BiFusion` two. Those layers then take
    maps of ``dtype`` (by default their own) and give channels-last ones. Their weights are buffers.

    A Conv that the kernel does not cover, such as a dilated, grouped or reflect-padded one, keeps
    torch's convolution with its batch norm folded in, and so does a ``Conv2d`` followed by a
    ``BatchNorm2d`` in a ``Sequential``. Subclasses and layers with hooks are not rewritten.
    """
    return fold_in_place(copy.deepcopy(network), dtype)


def fold_in_place(network: nn.Module, dtype: torch.dtype | None, blends: bool = True) -> Any:
    """As :func:`fold`, for a caller that already has its own copy.

    Without ``blends`` a BiFusion keeps its own ops, which is faster where torch's convolution
    would run, since that needs its inputs concatenated.
    """

    def rewritten(layer: nn.Module) -> nn.Module:
        if _fits_the_kernel(layer):
            assert isinstance(layer, Conv)
            weight, bias = _folded_weights(layer.conv, layer.norm)
            weight = weight.to(dtype or layer.conv.weight.dtype)
            return FoldedConv(weight, bias, layer.conv.stride[0])
        if blends and _has_linear_blends(layer):
            assert isinstance(layer, BiFusion)
            return FoldedBiFusion(layer, dtype or layer.top_down.conv.weight.dtype)

        # Not named_children(), which skips a layer that is used twice.
        children = [(name, child) for name, child in layer._modules.items() if child is not None]
        for name, child in children:
            layer.add_module(name, rewritten(child))
        if type(layer) is Conv:
            _fold_norm(layer, "conv", "norm")
            layer.to(dtype)
        elif type(layer).forward in (nn.Sequential.forward, ConvSequence.forward):
            for conv_name, norm_name in itertools.pairwise(name for name, _ in children):
                _fold_norm(layer, conv_name, norm_name)
        return layer

    # Tensors made in inference mode could not be loaded into later.
    with torch.inference_mode(False), torch.no_grad():
        return rewritten(network.eval().requires_grad_(False)).eval()


class FoldedBiFusion(nn.Module):
    """Bi-Fusion as two convolutions. Its blends are linear, so they move into their weights."""

    def __init__(self, layer: BiFusion, dtype: torch.dtype) -> None:
        super().__init__()
        # Blending unit vectors gives each input's share in each blend.
        blend_weights = widened(layer.weights.cpu())
        visible, infrared, top_down = torch.eye(3, dtype=blend_weights.dtype, device="cpu")
        top_down_shares = weighted_fusion((visible, infrared), blend_weights, layer.eps)[:2]
        visible_shares, infrared_shares = cross_fusion(
            visible, infrared, top_down, blend_weights, layer.eps
        )

        weight, bias = _blended_weights(layer.top_down, top_down_shares)
        self.top_down = FoldedConv(weight.to(dtype), bias, stride=1)
        visible_weight, visible_bias = _blended_weights(layer.visible, visible_shares)
        infrared_weight, infrared_bias = _blended_weights(layer.infrared, infrared_shares)
        weight = torch.cat((visible_weight, infrared_weight))
        self.both = FoldedConv(weight.to(dtype), torch.cat((visible_bias, infrared_bias)), stride=1)

    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        return self.both(visible, infrared, self.top_down(visible, infrared))


def _blended_weights(block: Conv, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Weights that do to several concatenated maps what ``block`` does to a blend of them."""
    weight, bias = _folded_weights(block.conv, block.norm)
    return torch.cat([share * weight for share in shares], dim=1), bias


def _folded_weights(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of ``norm(conv(x))`` as one convolution, in float32 or wider."""
    dtype = acc_dtype(conv.weight)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv_w=conv.weight.to(dtype),
        conv_b=None if conv.bias is None else conv.bias.to(dtype),
        bn_rm=norm.running_mean.to(dtype),
        bn_rv=norm.running_var.to(dtype),
        bn_eps=norm.eps,
        bn_w=norm.weight.to(dtype) if norm.affine else None,
        bn_b=None if norm.bias is None else norm.bias.to(dtype),
    )
    return weight.detach(), bias.detach()


def _fold_norm(parent: nn.Module, conv_name: str, norm_name: str) -> None:
    """Fold one child of ``parent`` into the other, if they are a convolution and a batch norm."""
    conv: Any = getattr(parent, conv_name)
    norm: Any = getattr(parent, norm_name)
    if not _can_fold(conv, norm):
        return
    weight, bias = _folded_weights(conv, norm)
    folded = copy.deepcopy(conv)  # another layer may share it
    weight = weight.to(conv.weight.dtype, memory_format=torch.channels_last)
    folded.weight = nn.Parameter(weight, requires_grad=False)
    folded.bias = nn.Parameter(bias.to(weight.dtype), requires_grad=False)
    parent.add_module(conv_name, folded)
    parent.add_module(norm_name, nn.Identity())


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    """A subclass or a hook may compute anything, and a norm needs its running statistics."""
    return (
        type(conv) is nn.Conv2d
        and type(norm) in (nn.BatchNorm2d, nn.SyncBatchNorm)
        and norm.running_mean is not None
        and not has_hooks(conv)
        and not has_hooks(norm)
    )


def _fits_the_kernel(layer: nn.Module) -> bool:
    """Whether ``layer`` is a Conv whose convolution is of the kind that Conv itself builds."""
    if type(layer) is not Conv or has_hooks(layer) or not _can_fold(layer.conv, layer.norm):
        return False
    return is_square_and_centred(layer.conv) and layer.conv.groups == 1


def _has_linear_blends(layer: nn.Module) -> bool:
    """Whether ``layer`` is a BiFusion whose three convolutions can take in its blends."""
    if type(layer) is not BiFusion or has_hooks(layer):
        return False
    return all(
        _fits_the_kernel(block) and block.conv.kernel_size == block.conv.stride == (1, 1)
        for block in (layer.top_down, layer.visible, layer.infrared)
    )
