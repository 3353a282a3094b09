"""Launching, loading and addressing, for all the kernels."""

from typing import Any

import torch
import triton
import triton.language as tl


def launch(kernel: Any, programs: int, **arguments: Any) -> None:
    """Run ``programs`` programs, on the device of the first argument, which is a tensor."""
    if programs:
        first = next(iter(arguments.values()))
        with torch.cuda.device(first.get_device()):
            kernel[(programs,)](**arguments)


@triton.jit
def _empty_kernel(unused: tl.tensor) -> None:
    pass


def probe() -> None:
    """Compile and launch a kernel on the current GPU, which raises if Triton cannot work there."""
    _empty_kernel[(1,)](unused=0)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    """Load as float32, or as float64 if the data is."""
    values = tl.load(pointers, mask=mask, other=other)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def program_tile(CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    """This program's channels ``[1, BLOCK_C]``, and its index among the programs that have them."""
    blocks: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    channel = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    return channel[None, :], (tl.program_id(0) // blocks).to(tl.int64)


@triton.jit
def element_offset(
    image: tl.tensor,
    channel: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """The offset of an element in a dense map. ``image`` is 64 bits wide, and so is the result."""
    if CHANNELS_LAST:
        offset = (image * pixels + pixel) * CHANNELS + channel
    else:
        offset = (image * CHANNELS + channel) * pixels + pixel
    return offset
