"""The layouts and types in which kernels take their tensors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """True for a channels-last map and for a slice of one. All else is made contiguous."""
    return not x.is_contiguous() and x.dim() == 4 and x.stride(1) == 1


def layout_of(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def dense_like(x: Tensor, *tensors: Tensor) -> list[Tensor]:
    """``tensors`` without gaps, in the layout of ``x``. Those already so are not copied."""
    layout = layout_of(x)
    return [tensor.contiguous(memory_format=layout) for tensor in tensors]


def empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=layout_of(x))


def acc_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``, without its microsecond where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """Contiguous, and float32 if it was narrower."""
    return cast(tensor, acc_dtype(tensor)).contiguous()


def as_parameter(parameter: Tensor, x: Tensor) -> Tensor:
    """Contiguous, and of the type in which sums of ``x`` are taken."""
    return cast(parameter, acc_dtype(x)).contiguous()


def promoted(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Under autocast, floating-point tensors of several types take the widest."""
    dtypes = [tensor.dtype for tensor in tensors]
    if len(set(dtypes)) < 2 or not all(dtype.is_floating_point for dtype in dtypes):
        return list(tensors)
    widest = functools.reduce(torch.promote_types, dtypes)
    return [tensor.to(widest) for tensor in tensors]
