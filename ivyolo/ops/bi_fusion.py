"""The Bi-Fusion layer of the IV-YOLO paper."""

from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.ops import _bi_fusion_ops, _native
from ivyolo.ops._backend import use_kernel
from ivyolo.ops._hooks import can_bypass
from ivyolo.ops._tensors import cast
from ivyolo.ops.conv import Conv
from ivyolo.ops.cross import cross_fusion
from ivyolo.ops.fusion import weighted_fusion

# The fused kernel's matrix product is tuned for these. Elsewhere torch's convolution is used.
_CPU_HAS_KERNEL = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class BiFusion(nn.Module):
    """Fuse a visible and an infrared map, each ``[N, C, H, W]``, into one such map (Eq. 3 to 5).

    The first half of the result's channels comes from the visible side, the rest from the infrared.

    On an x86 CPU the whole layer is one kernel, in training and in inference. It runs step by step
    on other devices, in float64, for a gradient in eval mode, and where one of its parts has been
    replaced or has hooks.
    """

    def __init__(self, channels: int, eps: float = 1e-4) -> None:
        super().__init__()
        if channels < 2:
            raise ValueError(f"channels must be at least 2, not {channels}")
        self.weights = nn.Parameter(torch.ones(2))
        self.eps = eps
        self.top_down = Conv(channels, channels)
        self.visible = Conv(channels, channels // 2)
        self.infrared = Conv(channels, channels - channels // 2)

    def forward(self, visible: Tensor, infrared: Tensor) -> Tensor:
        if self._fits_kernel(visible, infrared):
            return self._fused(visible, infrared)
        top_down = self.top_down(weighted_fusion((visible, infrared), self.weights, self.eps))
        visible, infrared = cross_fusion(visible, infrared, top_down, self.weights, self.eps)
        return torch.cat((self.visible(visible), self.infrared(infrared)), dim=1)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"

    def _fits_kernel(self, visible: Tensor, infrared: Tensor) -> bool:
        """Whether the kernel does all that the steps would. Those also report any bad input."""
        if not (_CPU_HAS_KERNEL and use_kernel(visible) and isinstance(infrared, Tensor)):
            return False
        if _native.on_gpu(visible) or visible.dim() != 4 or infrared.shape != visible.shape:
            return False
        batch, channels, height, width = visible.shape
        widths = channels, channels // 2, channels - channels // 2
        blocks = self.top_down, self.visible, self.infrared
        if batch * height * width < 2 or not all(
            self._is_plain(block, channels, outputs)
            for block, outputs in zip(blocks, widths, strict=True)
        ):
            return False
        dtypes = {visible.dtype, infrared.dtype, self.top_down.conv.weight.dtype}
        if not dtypes <= _bi_fusion_ops.DTYPES:
            return False
        if len(dtypes) > 1 and not torch.is_autocast_enabled("cpu"):
            return False
        if self.training or not torch.is_grad_enabled():
            return True
        return not any(tensor.requires_grad for tensor in (visible, infrared, *self.parameters()))

    def _is_plain(self, block: Any, inputs: int, outputs: int) -> bool:
        """Whether ``block`` is still the Conv that ``__init__`` made, and in this layer's mode."""
        if type(block) is not Conv:
            return False
        conv, norm = block.conv, block.norm
        return (
            type(conv) is nn.Conv2d
            and type(norm) is nn.BatchNorm2d
            and conv.weight.shape == (outputs, inputs, 1, 1)
            and conv.stride == (1, 1)
            and conv.padding == (0, 0)
            and conv.bias is None
            and norm.training == self.training
            and norm.affine
            and norm.track_running_stats
            and norm.momentum is not None
            and norm.eps == self.top_down.norm.eps
            and can_bypass(block)
            and can_bypass(conv)
            and can_bypass(norm)
        )

    def _fused(self, visible: Tensor, infrared: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            visible, infrared = cast(visible, dtype), cast(infrared, dtype)
        blocks = self.top_down, self.visible, self.infrared
        norms: list[Any] = [block.norm for block in blocks]
        scales, biases = [norm.weight for norm in norms], [norm.bias for norm in norms]
        with torch.autocast("cpu", enabled=False):  # whose cat refuses the other 16-bit type
            arguments = _bi_fusion_ops.Arguments(
                visible=visible,
                infrared=infrared,
                weights=self.weights,
                conv_weights=torch.cat([block.conv.weight for block in blocks]).flatten(1),
                norm_parameters=torch.cat(scales + biases).view(2, -1),
                eps=self.eps,
                norm_eps=norms[0].eps,
            )
            if not self.training:
                means = [norm.running_mean for norm in norms]
                variances = [norm.running_var for norm in norms]
                return _bi_fusion_ops.infer(torch.cat(means + variances).view(2, -1), *arguments)
        out, statistics, _ = _bi_fusion_ops.train(*arguments)
        _update_running_statistics(norms, statistics, count=visible.numel() // visible.shape[1])
        return out


def _update_running_statistics(norms: list[Any], statistics: Tensor, count: int) -> None:
    """As each ``BatchNorm2d`` would, which keeps the unbiased variance."""
    widths = [norm.num_features for norm in norms]
    means = statistics[0].split(widths)
    variances = (statistics[1] * (count / (count - 1))).split(widths)
    for norm, mean, variance in zip(norms, means, variances, strict=True):
        norm.running_mean.lerp_(cast(mean, norm.running_mean.dtype), norm.momentum)
        norm.running_var.lerp_(cast(variance, norm.running_var.dtype), norm.momentum)
        norm.num_batches_tracked.add_(1)
