"""The CPU kernel of the folded convolution: its weight layout, and its call."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.ops import _native

BLOCK = 16  # kLanes of kernels/cpu/loops.h


def supports(dtype: torch.dtype) -> bool:
    """Whether this CPU has a kernel for maps of ``dtype``."""
    in_pairs = dtype == torch.bfloat16 and _native.load("cpu").convolves_bfloat16()
    return in_pairs or dtype == torch.float32


def pack_weights(parts: Sequence[Tensor]) -> Tensor:
    """Each map's weights ``[k, k, C, out]`` as the blocks of kernels/cpu/layers/conv.cpp."""
    word = 4 // parts[0].element_size()
    padded = [functional.pad(p, (0, -p.shape[3] % BLOCK, 0, -p.shape[2] % word)) for p in parts]
    terms = torch.cat([part.flatten(0, 2) for part in padded])
    return terms.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, word)).permute(2, 0, 3, 1).contiguous()


def conv_silu(
    *,
    maps: Sequence[tuple[Tensor, int, int]],
    weights: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    residual_stride: int,
    out: Tensor,
    height: int,
    width: int,
    kernel_size: int,
    stride: int,
) -> None:
    """Each of ``maps`` is a tensor, its pixel stride, and 1 if it is to be upsampled."""
    _native.call_cpu(
        "conv_silu",
        out,
        [(x.data_ptr(), x.shape[1], pixel_stride, shift) for x, pixel_stride, shift in maps],
        weights.data_ptr(),
        bias.data_ptr(),
        0 if residual is None else residual.data_ptr(),
        residual_stride,
        out.data_ptr(),
        out.shape[0],
        height,
        width,
        out.shape[1],
        kernel_size,
        stride,
    )
