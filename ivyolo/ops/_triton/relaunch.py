"""Launching a kernel again without Triton's lookup, which costs more than the launch itself."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a variant of its own for a pointer that is not so aligned
_INT32_END = 1 << 31

compiled_kernels: dict[Hashable, Any] = {}


def relaunch(kernel: Any, programs: int, *, num_warps: int, **arguments: Any) -> None:
    """As ``common.launch``, for kernels that run hundreds of times in an eager training step.

    ``arguments`` are all of the kernel's, in its order, starting with a tensor. Its constexpr
    parameters have upper-case names, and its integers are marked ``do_not_specialize``.
    """
    device = next(iter(arguments.values())).get_device()
    variant: list[Hashable] = [kernel.fn, device, num_warps]
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            variant += (value.dtype, value.data_ptr() % _ALIGNMENT == 0)
        elif value is None or name.isupper():
            variant.append(value)
        else:
            variant.append(value < _INT32_END)
    key = tuple(variant)
    with torch.cuda.device(device):
        if (compiled := compiled_kernels.get(key)) is not None:
            compiled[programs, 1, 1](*arguments.values())
            return
        assert list(arguments) == kernel.arg_names
        # Triton's interpreter returns None, and so comes here every time.
        compiled_kernels[key] = kernel[(programs,)](**arguments, num_warps=num_warps)
