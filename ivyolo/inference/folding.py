"""A copy of the network that is rewritten for inference."""

import copy

import torch
from torch import Tensor, nn

from ivyolo import ops
from ivyolo.model import IVYOLO
from ivyolo.ops.folded import FoldedConv, has_conv_kernel


def _without_norm(block: ops.Conv) -> tuple[Tensor, Tensor]:
    folded = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
    assert folded.bias is not None
    return folded.weight.detach(), folded.bias.detach()


class FoldedBiFusion(nn.Module):
    """Bi-Fusion as two convolutions. Its blends are linear, so they move into their weights."""

    def __init__(self, layer: ops.BiFusion, dtype: torch.dtype) -> None:
        super().__init__()
        # Blending unit vectors gives each input's share in each blend.
        visible, infrared, top_down = torch.eye(3).to(layer.weights)
        settings = layer.weights, layer.eps
        down = ops.reference.weighted_fusion((visible, infrared), *settings)[:2]
        brackets = ops.reference.cross_fusion(visible, infrared, top_down, *settings)

        def spread(block: ops.Conv, shares: Tensor) -> tuple[Tensor, Tensor]:
            weight, bias = _without_norm(block)
            return torch.cat([share * weight for share in shares], dim=1).to(dtype), bias

        self.top_down = FoldedConv(*spread(layer.top_down, down), stride=1)
        weights, biases = zip(*map(spread, (layer.visible, layer.infrared), brackets), strict=True)
        self.both = FoldedConv(torch.cat(weights), torch.cat(biases), stride=1)

    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        return self.both(visible, infrared, self.top_down(visible, infrared))


def fold(model: IVYOLO, device: torch.device, dtype: torch.dtype) -> IVYOLO:
    network = copy.deepcopy(model).to(device, torch.float32).eval().requires_grad_(False)
    joins_freely = has_conv_kernel(torch.empty(0, dtype=dtype, device=device))

    def rewrite(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if isinstance(child, ops.Conv):
                weight, bias = _without_norm(child)
                parent.add_module(name, FoldedConv(weight.to(dtype), bias, child.conv.stride[0]))
            elif isinstance(child, ops.BiFusion) and joins_freely:
                parent.add_module(name, FoldedBiFusion(child, dtype))
            else:
                rewrite(child)

    rewrite(network)
    return network
