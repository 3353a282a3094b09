"""A setting of the C library's allocator, for processes that ivyolo owns."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc keep freed blocks for reuse, until the process ends.

    It otherwise returns large ones at once, and on a CPU every training step then pays page faults
    for all its activations. The command line calls this; a program of your own may.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
