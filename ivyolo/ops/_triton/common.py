"""Launching, loading and addressing, for all the kernels."""

from typing import Any

import torch
import triton
import triton.language as tl


def launch(kernel: Any, programs: int, first: torch.Tensor, *arguments: Any, **meta: Any) -> None:
    """Run ``programs`` programs on the device of ``first``, the kernel's first argument."""
    if programs:
        with torch.cuda.device(first.get_device()):
            kernel[(programs,)](first, *arguments, **meta)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    """Load in the type in which sums are taken."""
    values = tl.load(pointers, mask=mask, other=other)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def program_tile(CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    """Split the program's number into a block of channels, as a row, and what remains."""
    blocks: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    channel = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    return channel[None, :], (tl.program_id(0) // blocks).to(tl.int64)


@triton.jit
def place(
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
