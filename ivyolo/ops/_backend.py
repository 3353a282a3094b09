"""The choice between an op's kernel and its reference."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from ivyolo.ops import _native

Backend = Literal["auto", "fused", "reference"]
P = ParamSpec("P")
R = TypeVar("R")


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


def current_backend() -> Backend:
    """What :func:`use_backend` has chosen for this thread."""
    return _choice.backend


@functools.cache
def _report_once(problem: str) -> None:
    warnings.warn(f"{problem}. Until then a slower path is used.", RuntimeWarning, stacklevel=5)


def _has_kernel(device: torch.device | None, gpu_family: _native.Family, required: bool) -> bool:
    """``device`` is None for the CPU, since reading a device's type is slow."""
    if device is None:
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
    """torch.compile must run this, not trace it: in 2.11 a traced is_exporting() is always true."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


# This is all that torch.compiler.assume_constant_result does, and calling that would add a second
# to our import, for torch._dynamo. The tests compile every op with no graph break.
for _function in (_has_kernel, _is_exporting):
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


def use_kernel(tensor: Tensor, gpu_family: _native.Family = "triton") -> bool:
    """Whether to call the registered op on ``tensor``, rather than the reference.

    False if ``tensor`` is not one, so that the reference raises the TypeError that names it.
    """
    backend = _choice.backend
    if backend == "reference" or not isinstance(tensor, Tensor):
        return False
    if backend == "auto" and _is_exporting():
        return False
    return _has_kernel(None if tensor.is_cpu else tensor.device, gpu_family, backend == "fused")


def use_cpu_kernel(tensor: Tensor) -> bool:
    """As :func:`use_kernel`, for an op whose GPU form is its reference."""
    return tensor.is_cpu and not _native.on_gpu(tensor) and use_kernel(tensor)


def choose_box_op(boxes: Tensor, op: Any, reference: Callable[P, R]) -> Callable[P, R]:
    """The registered ``op`` or its ``reference``, whichever is to run on ``boxes``.

    The box references are slow, so a device with no kernel sends its tensors to the CPU's.
    """
    if use_kernel(boxes, "cuda"):
        return op
    if _choice.backend == "reference" or not isinstance(boxes, Tensor):
        return reference
    if torch.jit.is_tracing():  # a trace cannot hold the references' loops
        if _has_kernel(None if boxes.is_cpu else boxes.device, "cuda", False):
            return op
    elif _is_exporting():
        return reference
    if boxes.is_meta:
        return op
    if boxes.is_cpu:
        return reference
    return _through_cpu(choose_box_op(torch.empty(0, device="cpu"), op, reference), boxes.device)


def _through_cpu(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def run(*arguments: Any, **settings: Any) -> Any:
        on_cpu = [value.cpu() if isinstance(value, Tensor) else value for value in arguments]
        result = function(*on_cpu, **settings)
        if isinstance(result, Tensor):
            return result.to(device)
        return tuple(tensor.to(device) for tensor in result)

    return run
