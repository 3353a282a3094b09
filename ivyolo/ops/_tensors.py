"""The layouts and types in which kernels take their tensors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_WIDE = frozenset({torch.float32, torch.float64})


def has_data(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary tensor, and not a compiler's stand-in or a subclass."""
    return not torch.compiler.is_compiling() and type(x) is Tensor


def is_eager(x: Tensor) -> bool:
    """Whether ``x`` has data, and no compiler or tracer needs to see the ops that it meets."""
    return has_data(x) and not is_in_torch_dispatch_mode()


def is_channels_last(x: Tensor) -> bool:
    """True for a channels-last map and for a slice of one. Kernels treat all else as contiguous."""
    return not x.is_contiguous() and x.dim() == 4 and x.stride(1) == 1


def layout_of(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def dense_like(tensor: Tensor, model: Tensor) -> Tensor:
    """``tensor`` without gaps, in the layout of ``model``. It is copied only if it must be."""
    return tensor.contiguous(memory_format=layout_of(model))


def empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=layout_of(x))


def acc_dtype(x: Tensor) -> torch.dtype:
    """The type in which values of ``x`` are accumulated."""
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``, which costs a microsecond even where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """Contiguous, and float32 if it was narrower."""
    return (tensor if tensor.dtype in _WIDE else tensor.float()).contiguous()


def as_parameter(parameter: Tensor, x: Tensor) -> Tensor:
    """Contiguous, and of the type in which sums of ``x`` are taken."""
    return cast(parameter, acc_dtype(x)).contiguous()


def as_labels(labels: Tensor) -> Tensor:
    return cast(labels, torch.int64).contiguous()


def promoted(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Under autocast, floating-point tensors of several types take the widest."""
    dtypes = [tensor.dtype for tensor in tensors]
    if len(set(dtypes)) < 2 or not all(dtype.is_floating_point for dtype in dtypes):
        return list(tensors)
    widest = functools.reduce(torch.promote_types, dtypes)
    return [tensor.to(widest) for tensor in tensors]
