"""The choice between an op's kernel and its reference."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ivyolo.ops import _native

Backend = Literal["auto", "fused", "reference"]


class _Choice(threading.local):
    def __init__(self) -> None:
        self.backend: Backend = "auto"


_choice = _Choice()


@contextlib.contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Choose what the ops run on, within this block and this thread.

    ``auto`` takes a kernel where there is one and the reference otherwise, as it does during
    export. ``fused`` raises where there is no kernel. ``reference`` is always plain PyTorch.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}, not {backend!r}")
    previous, _choice.backend = _choice.backend, backend
    try:
        yield
    finally:
        _choice.backend = previous


@functools.cache
def _report_once(problem: str) -> None:
    warnings.warn(f"{problem}. Until then a slower path is used.", RuntimeWarning, stacklevel=5)


def _has_kernel(device: torch.device, gpu_family: _native.Family, required: bool) -> bool:
    if device.type == "cpu":
        problem = _native.problem("cpu")
    elif device.type == "cuda":
        problem = _native.problem(gpu_family, device.index)
    elif required:
        problem = f"ivyolo has no kernels for {device.type} tensors"
    else:
        return False
    if problem and required:
        raise RuntimeError(problem)
    if problem:
        _report_once(problem)
    return not problem


def _is_exporting() -> bool:
    """Must be run, not traced: under torch 2.11 a traced is_exporting() is always true."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


# What torch.compiler.assume_constant_result does, without the second that it takes to import.
for _function in (_has_kernel, _is_exporting):
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


def use_kernel(tensor: Tensor, gpu_family: _native.Family = "triton") -> bool:
    """Whether to call the registered op on ``tensor``. The reference reports what is no tensor."""
    backend = _choice.backend
    if backend == "reference" or not isinstance(tensor, Tensor):
        return False
    if backend == "auto" and _is_exporting():
        return False
    return _has_kernel(tensor.device, gpu_family, backend == "fused")


def run_box_op(op: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> Any:
    """Call a box op, whose first argument is boxes. A device with no kernel borrows the CPU's."""
    boxes = arguments[0]
    if torch.jit.is_tracing() and _has_kernel(boxes.device, "cuda", False):
        return op(*arguments)  # a trace cannot hold the references' loops
    if use_kernel(boxes, "cuda") or (isinstance(boxes, Tensor) and boxes.is_meta):
        return op(*arguments)
    in_place = _choice.backend == "reference" or _is_exporting()
    if in_place or not isinstance(boxes, Tensor) or boxes.is_cpu:
        return reference(*arguments)
    return _borrow_cpu(op, reference, *arguments)


def _borrow_cpu(op: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> Any:
    device = arguments[0].device
    moved = [value.cpu() if isinstance(value, Tensor) else value for value in arguments]
    result = run_box_op(op, reference, *moved)
    return result.to(device) if isinstance(result, Tensor) else tuple(r.to(device) for r in result)
