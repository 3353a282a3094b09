"""Each benchmark times one contender on one case. Contenders of a case share a group."""

import ctypes
import os
import re
import time
from pathlib import Path

import pytest
import torch

from ivyolo.allocator import keep_freed_memory

keep_freed_memory()  # peers make more temporaries than we do, so they gain more from this
HAS_GPU = torch.cuda.is_available()
BUDGET = 0.25  # seconds of timing for each contender, or one call if that is longer


@pytest.fixture(autouse=True, scope="session")
def _warm():
    """A virtual machine's cores can take ten seconds of load to reach their speed."""
    matrix, end = torch.rand(1024, 1024), time.monotonic() + 15 * (not HAS_GPU)
    while time.monotonic() < end:
        torch.mm(matrix, matrix)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU"))]
)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["1 thread", "all threads"])
def threads(request, device):
    count = torch.get_num_threads()
    if request.param == "1 thread":
        if device.type == "cuda":
            pytest.skip("threads are for the CPU")
        torch.set_num_threads(1)
    yield f", {request.param}" if device.type == "cpu" else ""
    torch.set_num_threads(count)


@pytest.fixture(scope="session")
def ultralytics(tmp_path_factory):
    """With everything off that would reach the network."""
    folder = tmp_path_factory.mktemp("ultralytics")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    threads = torch.get_num_threads()
    module = pytest.importorskip("ultralytics")
    module.utils.torch_utils.NUM_THREADS = threads  # it would leave one core idle
    return module


def peak_megabytes(call, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return peak() - before


@pytest.fixture
def race(benchmark, request):
    """Time ``call`` as ``contender``. The cases of one ``row`` are reported as a range."""
    callspec = getattr(request.node, "callspec", None)
    device = torch.device(callspec.params.get("device", "cpu") if callspec else "cpu")

    def run(table, row, contender, call, case="", budget=BUDGET, memory=False, notes=None):
        notes = {} if notes is None else notes

        def finished():
            call()
            if device.type == "cuda":
                torch.cuda.synchronize()

        def seconds():
            start = time.perf_counter()
            finished()
            return time.perf_counter() - start

        once = seconds()
        once = once if once > 2 else min(seconds(), seconds())
        if memory:
            notes["peak MB"] = peak_megabytes(call, device)
        # Short calls on a GPU are queued in tens, so that waiting for it is not what is timed.
        repeats = 10 if once < 1e-3 else 1

        def repeated():
            for _ in range(repeats - 1):
                call()
            finished()

        benchmark.group = f"{table}, {device.type}: {row} {case}"
        benchmark.extra_info.update(table=f"{table}-{device.type}", row=row, case=case)
        benchmark.extra_info.update(contender=contender, repeats=repeats, notes=notes)
        rounds = max(1 if once > 2 else 3, int(budget / once / repeats))
        benchmark.pedantic(repeated, rounds=rounds, warmup_rounds=int(once < 0.1))

    return run


def pytest_benchmark_update_json(output_json):
    """Make the medians those of one call, and say what they were measured on."""
    from importlib import metadata

    for result in output_json["benchmarks"]:
        result["extra_info"]["seconds"] = (
            result["stats"]["median"] / result["extra_info"]["repeats"]
        )
    packages = "torch", "triton", "torchvision", "onnxruntime", "powerboxes", "ultralytics"
    installed = {dist.name: dist.version for dist in metadata.distributions()}
    cpu = output_json["machine_info"]["cpu"]
    features = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in cpu.get("flags", ())]
    output_json["setting"] = {
        "cpu": f"{cpu.get('brand_raw')}, {torch.get_num_threads()} cores ({', '.join(features)})",
        "cuda": torch.cuda.get_device_name() if HAS_GPU else None,
        "versions": ", ".join(f"{n} {installed[n]}" for n in packages if n in installed),
    }
