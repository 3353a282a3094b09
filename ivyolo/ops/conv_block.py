"""Training a convolution and the layers round it as one CPU kernel, where the layers allow it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ivyolo.ops import _cpu_conv
from ivyolo.ops._backend import use_cpu_kernel
from ivyolo.ops._conv_block_ops import LARGEST_ROW, Extras, Layer, conv_block
from ivyolo.ops._hooks import can_bypass, has_hooks
from ivyolo.ops._tensors import cast, has_data
from ivyolo.ops.norm import can_fuse

_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Identity: "none"}


def try_conv_block(
    conv: Any,
    norm: Any,
    activation: str,
    maps: Sequence[Tensor],
    coarse: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor | None:
    """``activation(norm(conv(x))) + residual``, or None if the caller must take those steps.

    The channels of ``x`` are those of ``coarse`` at twice its size, then those of each of ``maps``.
    ``activation`` is ``silu``, ``relu`` or ``none``. With a ``norm`` of None, ``conv`` has a bias
    and nothing follows it. The kernel takes plain modules in training mode, without hooks, and
    channels-last maps of float32 or bfloat16 on the CPU. A compiler gets the steps.
    """
    sources = list(maps) if coarse is None else [coarse, *maps]
    if not (conv.training and maps and all(map(_is_plain_map, sources))):
        return None
    if not _is_plain_conv(conv, sources):
        return None
    weight, bias = conv.weight, conv.bias
    autocasts = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocasts else weight.dtype
    if weight.dtype != torch.float32 or not _cpu_conv.supports(dtype):
        return None
    if any(x.dtype not in (dtype, torch.float32) for x in sources):
        return None
    sources = [cast(x, dtype) for x in sources]
    upsamples, stride = coarse is not None, conv.stride[0]

    if norm is None:
        if bias is None:
            return None
        layer = Layer(sources, upsamples, weight, None, bias, stride, "none", eps=0.0)
        return conv_block(layer, Extras())

    batch, _, height, width = maps[0].shape
    shape = batch, conv.out_channels, (height - 1) // stride + 1, (width - 1) // stride + 1
    if bias is not None or not can_fuse(norm) or batch * shape[2] * shape[3] < 2:
        return None
    scale, shift = norm.weight, norm.bias
    if scale.dtype != torch.float32 or shift is None:
        return None
    if residual is not None and not (
        _is_plain_map(residual) and residual.dtype == dtype and residual.shape == shape
    ):
        return None
    running = None, None, None
    if norm.track_running_stats:
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    layer = Layer(sources, upsamples, weight, scale, shift, stride, activation, norm.eps)
    return conv_block(layer, Extras(residual, *running, norm.momentum))


class ConvSequence(nn.Sequential):
    """A ``Sequential`` of a convolution, a batch norm and an activation, fused in training."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and len(self) == 3):
            return super().forward(x)
        conv, norm, activation = self
        name = _ACTIVATIONS.get(type(activation))
        if name and not has_hooks(activation):
            fused = try_conv_block(conv, norm, name, [x])
            if fused is not None:
                return fused
        if x.is_cpu and torch.is_autocast_enabled("cpu") and _has_slow_gradient(conv):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float()).to(x.dtype)
        return super().forward(x)


def _has_slow_gradient(conv: nn.Module) -> bool:
    """oneDNN's bfloat16 gradients of these depthwise convolutions are far slower than float32's."""
    is_depthwise = isinstance(conv, nn.Conv2d) and conv.groups > 1
    return is_depthwise and (conv.stride != (1, 1) or conv.kernel_size != (3, 3))


def _is_plain_map(x: Tensor) -> bool:
    return has_data(x) and use_cpu_kernel(x) and x.dim() == 4 and x.stride(1) == 1 and x.numel() > 0


def _is_plain_conv(conv: Any, sources: Sequence[Tensor]) -> bool:
    """Whether the kernel does all that calling ``conv`` would do."""
    if type(conv) is not nn.Conv2d or not can_bypass(conv):
        return False
    size, stride = conv.kernel_size[0], conv.stride[0]
    inputs, outputs = conv.in_channels, conv.out_channels
    return (
        _cpu_conv.is_square_and_centred(conv)
        and (conv.groups == 1 or (conv.groups == inputs == outputs and len(sources) == 1))
        and inputs == sum(x.shape[1] for x in sources)
        and (sources[-1].shape[3] + size) * (inputs + outputs) * size * stride <= LARGEST_ROW
    )
