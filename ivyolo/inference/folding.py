"""A copy of the network that is rewritten for inference."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo.model import IVYOLO
from ivyolo.ops import Conv


class FoldedConv(nn.Module):
    """A Conv whose batch norm is part of its weights."""

    def __init__(self, block: Conv, dtype: torch.dtype) -> None:
        super().__init__()
        folded = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
        self.weight = folded.weight.detach().to(dtype, memory_format=torch.channels_last)
        self.bias = folded.bias.detach().to(dtype)
        self.stride, self.padding = block.conv.stride, block.conv.padding

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return torch.ops.mkldnn._convolution_pointwise(
                x, self.weight, self.bias, self.padding, self.stride, (1, 1), 1, "swish", [], ""
            )
        return functional.silu(
            functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        )


def fold(model: IVYOLO, device: torch.device, dtype: torch.dtype) -> IVYOLO:
    network = copy.deepcopy(model).to(device, torch.float32).eval().requires_grad_(False)
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, Conv):
                parent.add_module(name, FoldedConv(child, dtype))
    return network
