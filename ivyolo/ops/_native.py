"""The three families of kernels: loading them, and finding out whether they can run here."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

Family = Literal["cpu", "cuda", "triton"]

_MODULES = {"cpu": "ivyolo._cpu", "cuda": "ivyolo._cuda", "triton": "ivyolo.ops._triton"}
_REMEDIES = {
    "cpu": "install a C++ compiler, then ivyolo again",
    "cuda": "install a CUDA toolkit to suit your driver, then ivyolo again with IVYOLO_CUDA=1",
    "triton": "Triton needs a C compiler, Python's headers, and a version that matches your torch"
    " and knows your GPU",
}
_ISA_LEVELS = {"AVX2": 1, "AVX512": 2}  # as in kernels/cpu/kernels.h


@functools.cache
def load(family: Family) -> Any:
    module = importlib.import_module(_MODULES[family])
    if family == "cpu":
        # Follows torch, so ATEN_CPU_CAPABILITY limits both.
        module.limit_isa(_ISA_LEVELS.get(torch.backends.cpu.get_cpu_capability(), 0))
    return module


@functools.cache
def problem(family: Family, device: int | None = None) -> str | None:
    """Why these kernels cannot be loaded, or cannot run on GPU ``device``; None if all is well.

    Loading proves little on a GPU, so an empty kernel is launched there.
    """
    try:
        module = load(family)
        if family != "cpu" and device is not None:
            with torch.cuda.device(device):
                if family == "cuda":
                    module.probe(stream=torch.cuda.current_stream().cuda_stream)
                else:
                    module.probe()
    except Exception as error:  # Triton's compiler and the tools that it runs raise many kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"ivyolo's {family} kernels are not available ({cause}): {_REMEDIES[family]}"
    return None


def on_gpu(tensor: Tensor) -> bool:
    """Tests replace this, to send CPU tensors to the GPU kernels' interpreters."""
    return tensor.is_cuda


def has_tensor_cores(tensor: Tensor) -> bool:
    """Those that Triton uses, which start with sm_80."""
    return torch.cuda.get_device_capability(tensor.device) >= (8, 0)


@contextlib.contextmanager
def current_stream(tensor: Tensor) -> Iterator[int]:
    """Select the GPU that holds ``tensor``, and give the handle of torch's stream there."""
    with torch.cuda.device(tensor.device):
        yield torch.cuda.current_stream().cuda_stream
