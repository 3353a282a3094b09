"""Fixtures that send the ops to each back end.

On a machine with a GPU, ``triton`` and ``cuda`` are that GPU. Without one they are Triton's
interpreter and the CUDA source built for the CPU, behind the same ops and launchers.
"""

import contextlib
import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from ivyolo import ops
from ivyolo.ops import _native

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available()
SHIM_FLAGS = [
    "-std=c++20",
    "-ffp-contract=off",
    "-DIVYOLO_EXACT_ROUNDING",
    "-pthread",
    f"-I{ROOT}/kernels",
    f"-I{ROOT}/tests/gpu/shim",
]
SHIM_SOURCE = ["-x", "c++", ROOT / "kernels/cuda/kernels.cu"]
_BAND = 256


@pytest.fixture(scope="session")
def cuda_on_cpu(tmp_path_factory):
    import pybind11

    path = tmp_path_factory.mktemp("shim") / "_cuda.so"
    includes = f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"
    link = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    sources = *SHIM_SOURCE, ROOT / "csrc/cuda.cpp"
    subprocess.run(
        [
            "c++",
            "-O1",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            *SHIM_FLAGS,
            *includes,
            *link,
            *sources,
            "-o",
            path,
        ],
        check=True,
    )
    # Under a name of its own, or Python would hand back the real extension if that is loaded.
    spec = importlib.util.spec_from_file_location("shim._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def pretend_gpu(monkeypatch, cuda=None):
    """Make the ops treat CPU tensors as they would a GPU's."""
    load = _native.load
    monkeypatch.setattr(_native, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(_native, "has_tensor_cores", lambda tensor: True)
    monkeypatch.setattr(_native, "load", lambda name: cuda if name == "cuda" else load(name))
    monkeypatch.setattr(_native, "current_stream", lambda tensor: contextlib.nullcontext(0))


@pytest.fixture
def guard_bands(monkeypatch):
    """Whatever the ops allocate starts as NaN (or -1), between bands that must stay so."""
    buffers = []

    def guarded(allocate):
        def replacement(*arguments, **options):
            tensor = allocate(*arguments, **options)
            from_ops = sys._getframe(1).f_globals["__name__"].startswith("ivyolo.ops")
            if not from_ops or type(tensor) is not torch.Tensor or tensor.is_meta:
                return tensor
            raw = torch.full(
                (tensor.nbytes + 2 * _BAND,), 255, dtype=torch.uint8, device=tensor.device
            )
            buffers.append(raw)
            offset = _BAND // tensor.element_size()
            return tensor.set_(raw.untyped_storage(), offset, tensor.shape, tensor.stride())

        return replacement

    monkeypatch.setattr(torch, "empty", guarded(torch.empty))
    monkeypatch.setattr(torch, "empty_like", guarded(torch.empty_like))
    yield
    assert all((raw[:_BAND] == 255).all() and (raw[-_BAND:] == 255).all() for raw in buffers)


def _enter(name, request, monkeypatch):
    if name == "triton":
        pytest.importorskip("triton")
    on_gpu = name in ("triton", "cuda")
    if on_gpu and not HAS_GPU:
        pretend_gpu(monkeypatch, request.getfixturevalue("cuda_on_cpu") if name == "cuda" else None)
    with ops.use_backend("reference" if name == "reference" else "fused"):
        yield torch.device("cuda" if on_gpu and HAS_GPU else "cpu")


@pytest.fixture(params=["cpu", "triton"])
def layer_device(request, monkeypatch, guard_bands):
    yield from _enter(request.param, request, monkeypatch)


@pytest.fixture(params=["cpu", "cuda", "reference"])
def box_device(request, monkeypatch, guard_bands):
    yield from _enter(request.param, request, monkeypatch)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU"))]
)
def device(request):
    """Real devices only."""
    return torch.device(request.param)
