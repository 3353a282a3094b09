"""Steering the process's memory management where its defaults cost much time."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def expect_large_blocks() -> None:
    """Allocate and free one block, untouched. glibc then keeps up to twice its size for reuse.

    That is how it adapts by itself, so no setting of the caller's process is overridden.
    """
    bytes(31 << 20)  # it adapts to blocks of up to 32 MB


def keep_freed_memory() -> bool:
    """Have glibc keep freed blocks for reuse, until the process ends. Returns whether it will.

    It otherwise returns large ones at once, and on a CPU every training step then pays page faults
    for all its activations. The command line calls this; a program of your own may.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    # glibc before 2.35 refuses so high a threshold. Setting the other one alone would then switch
    # off its own adaptation, and be slower than doing nothing.
    return bool(mallopt(_MMAP_THRESHOLD, 1 << 30) and mallopt(_TRIM_THRESHOLD, 1 << 30))
