"""The distances that box logits stand for, in one pass on the CPU."""

import torch
from torch import Tensor

from ivyolo.ops import _checks, _native
from ivyolo.ops._backend import use_cpu_kernel
from ivyolo.ops._registry import register
from ivyolo.ops._tensors import has_data
from ivyolo.ops.reference import mean_bins as reference

_DTYPES = _checks.FLOATS - {torch.float64}


def mean_bins(logits: Tensor) -> Tensor:
    """For each of four sides, the mean of the bins 0, 1, 2, ... under the softmax of its logits.

    Maps ``[..., 4 * bins]`` to ``[..., 4]`` in float32 or wider, and ignores up to three further
    logits. The reference runs for a gradient and for a compiler.
    """
    fits_kernel = (
        has_data(logits)
        and use_cpu_kernel(logits)
        and logits.dtype in _DTYPES
        and not (logits.requires_grad and torch.is_grad_enabled())
        and not torch._C._are_functorch_transforms_active()
    )
    return _op(logits) if fits_kernel else reference.mean_bins(logits)


def _allocate(logits: Tensor) -> Tensor:
    _checks.on_cpu("logits", logits, _DTYPES)
    if logits.dim() == 0 or logits.shape[-1] < 4:
        raise ValueError(f"logits has shape {list(logits.shape)}, but must have [..., 4 * bins]")
    return logits.new_empty((*logits.shape[:-1], 4), dtype=torch.float32)


def _average(logits: Tensor) -> Tensor:
    out = _allocate(logits)
    _native.load("cpu").mean_bins(logits=logits.contiguous(), out=out)
    return out


_op = register("_mean_bins(Tensor logits) -> Tensor", kernel=_average, fake=_allocate)
