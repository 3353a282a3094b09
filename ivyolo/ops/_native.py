"""The way to the kernels: which of them this machine has, and how they are called."""

import functools
import importlib
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

Family = Literal["cpu", "cuda", "triton"]

# As in kernels/dtype.h.
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}

_MODULES = {"cpu": "ivyolo._cpu", "cuda": "ivyolo._cuda", "triton": "ivyolo.ops._triton"}
_REMEDIES = {
    "cpu": "install a C++ compiler, then ivyolo again",
    "cuda": "install a CUDA toolkit to suit your driver, then ivyolo again with IVYOLO_CUDA=1",
    "triton": "install the triton package that matches your torch",
}


@functools.cache
def load(family: Family) -> ModuleType:
    module = importlib.import_module(_MODULES[family])
    if family == "cpu":
        # Follows torch, so ATEN_CPU_CAPABILITY limits both.
        module.limit_isa({"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0))
    return module


@functools.cache
def problem(family: Family, device: int | None = None) -> str | None:
    """Why these kernels cannot be loaded, or cannot run on GPU ``device``; None if all is well."""
    try:
        module = load(family)
        if family == "cuda" and device is not None:
            with torch.cuda.device(device):
                module.probe(torch.cuda.current_stream().cuda_stream)
    except (ImportError, RuntimeError) as error:
        return f"ivyolo's {family} kernels are not available ({error}): {_REMEDIES[family]}"
    return None


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def has_tensor_cores(tensor: Tensor) -> bool:
    """Those that Triton uses, which start with sm_80."""
    return torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def call_cpu(name: str, data: Tensor, *arguments: Any) -> None:
    """Run a kernel of kernels/cpu/kernels.h on elements of the type of ``data``."""
    getattr(load("cpu"), name)(torch.get_num_threads(), DTYPE_CODES[data.dtype], *arguments)


def call_cuda(name: str, data: Tensor, *arguments: Any) -> None:
    """Launch a kernel of kernels/cuda/kernels.h on the current stream of ``data``'s device."""
    with torch.cuda.device(data.device):
        stream = torch.cuda.current_stream().cuda_stream
        getattr(load("cuda"), name)(stream, DTYPE_CODES[data.dtype], *arguments)


def call_geometry(name: str, data: Tensor, *arguments: Any) -> None:
    """Run a kernel that both extensions have, with the same arguments."""
    (call_cuda if on_gpu(data) else call_cpu)(name, data, *arguments)


def addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
