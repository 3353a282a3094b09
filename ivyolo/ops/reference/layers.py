"""The ops of Bi-Fusion and Shuffle-SPP."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.ops import _checks
from ivyolo.ops._tensors import acc_dtype, is_channels_last, promoted


def _autocast(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not (len(inputs) and all(isinstance(x, Tensor) for x in inputs)):
        return inputs
    device = inputs[0].device.type
    return promoted(inputs) if device != "meta" and torch.is_autocast_enabled(device) else inputs


def _blend(inputs: Sequence[Tensor], weights: Tensor, eps: float) -> Tensor:
    shares = weights / (weights.sum() + eps)
    total = shares[0] * inputs[0].to(shares.dtype)
    for index in range(1, len(inputs)):
        total = total + shares[index] * inputs[index].to(shares.dtype)
    return total.to(inputs[0].dtype)


def weighted_fusion(inputs: Sequence[Tensor], weights: Tensor, eps: float = 1e-4) -> Tensor:
    """See :func:`ivyolo.ops.weighted_fusion`."""
    inputs = _autocast(inputs)
    _checks.weighted_fusion(inputs, weights, eps)
    return _blend(inputs, weights.to(acc_dtype(inputs[0])).relu(), eps)


def cross_fusion(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float = 1e-4
) -> tuple[Tensor, Tensor]:
    """See :func:`ivyolo.ops.cross_fusion`."""
    visible, infrared, top_down = _autocast((visible, infrared, top_down))
    _checks.cross_fusion(visible, infrared, top_down, weights, eps)
    weights = weights.to(acc_dtype(visible)).relu()
    return (
        _blend((visible, top_down), weights * weights[0], eps),
        _blend((infrared, top_down), weights.flip(0) * weights[1], eps),
    )


def pyramid_max_pool(x: Tensor, kernel_size: int = 5) -> Tensor:
    """See :func:`ivyolo.ops.pyramid_max_pool`."""
    _checks.pyramid_max_pool(x, kernel_size)
    levels = [x]
    for _ in range(3):
        empty = 0 in x.shape[1:]  # which max_pool2d refuses
        levels.append(
            x if empty else functional.max_pool2d(levels[-1], kernel_size, 1, kernel_size // 2)
        )
    return torch.cat(levels, dim=1)


def shuffle_attention(
    x: Tensor,
    channel_weight: Tensor,
    channel_bias: Tensor,
    spatial_weight: Tensor,
    spatial_bias: Tensor,
    groups: int,
    eps: float = 1e-5,
) -> Tensor:
    """See :func:`ivyolo.ops.shuffle_attention`."""
    parameters = channel_weight, channel_bias, spatial_weight, spatial_bias
    _checks.shuffle_attention(x, parameters, groups, eps)
    dtype = acc_dtype(x)
    channel_weight, channel_bias, spatial_weight, spatial_bias = (
        parameter.to(dtype)[:, None, None] for parameter in parameters
    )
    first, second = x.to(dtype).unflatten(1, (groups, 2, x.shape[1] // (2 * groups))).unbind(2)

    first = first * torch.sigmoid(channel_weight * first.mean((3, 4), keepdim=True) + channel_bias)
    centred = second - second.mean((3, 4), keepdim=True)
    norm = centred * torch.rsqrt(centred.square().mean((3, 4), keepdim=True) + eps)
    second = second * torch.sigmoid(spatial_weight * norm + spatial_bias)

    gated = torch.stack((first, second), dim=2).flatten(1, 3)
    shuffled = gated.unflatten(1, (2, x.shape[1] // 2)).transpose(1, 2).flatten(1, 2)
    if is_channels_last(x):  # spelt with permute, since vmap takes no memory_format
        return shuffled.to(x.dtype).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return shuffled.to(x.dtype).contiguous()
