"""Full float32 arithmetic on CUDA, where torch would otherwise use TF32's 10-bit mantissa."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock = threading.Lock()
_open_blocks: list[None] = []
_to_restore: list[tuple[Any, str]] = []


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """Turn TF32 off for convolutions and matrix products within the block.

    torch's settings belong to the process, so other threads see them while a block is open. They
    are put back when the last open block ends.
    """
    with _lock:
        if not _open_blocks:
            _turn_off_tf32()
        _open_blocks.append(None)
    try:
        yield
    finally:
        with _lock:
            _open_blocks.pop()
            while _to_restore and not _open_blocks:
                setting, value = _to_restore.pop()
                setting.fp32_precision = value


def _turn_off_tf32() -> None:
    # The settings form a tree, in which "none" inherits and reading one gives what it inherits.
    # Changing the parent first shows which children have a value of their own to put back.
    backends: Any = torch.backends
    all_of_cuda = backends.cudnn
    inherits = all_of_cuda.fp32_precision == backends.fp32_precision
    _to_restore.append((all_of_cuda, "none" if inherits else all_of_cuda.fp32_precision))
    all_of_cuda.fp32_precision = "ieee"
    for setting in (backends.cudnn.conv, backends.cuda.matmul):
        if setting.fp32_precision == "tf32":
            _to_restore.append((setting, "tf32"))
            setting.fp32_precision = "ieee"
