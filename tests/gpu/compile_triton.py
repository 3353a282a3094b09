"""Launch the Triton kernels through the real compiler and launcher, on a driver that runs nothing.

Run as a program, in a process without TRITON_INTERPRET, this prints what was launched as JSON.
With ``--network`` it launches the whole default network for an H100 instead, which takes a minute.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.nvidia import driver as nvidia

from ivyolo import ops
from ivyolo.cli.doctor_checks import layer_checks
from ivyolo.inference.torch_engine import TorchEngine
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.ops import _native
from ivyolo.ops._triton import conv, relaunch
from ivyolo.ops.norm import norm_silu
from tests.gpu.backends import pretend_gpu

CPU = torch.device("cpu")
BOTH_LAYOUTS = torch.contiguous_format, torch.channels_last
H100_PROCESSORS = 132


class StubDriver(nvidia.CudaDriver):
    """Its device index is its architecture, since Triton keeps kernels by device."""

    def __init__(self, folder):
        library = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_name("stub_libcuda.c")
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        self.libcuda = ctypes.CDLL(str(library), os.RTLD_GLOBAL)
        sys.setdlopenflags(os.RTLD_LAZY)  # the stub lacks the functions that Triton never calls
        triton.knobs.nvidia.libcuda_path = str(folder)
        super().__init__()
        self.architecture = 90
        self.get_current_device = lambda: self.architecture
        self.get_device_capability = lambda device: divmod(device, 10)
        self.get_current_stream = lambda device: 0

    def counter(self, name):
        return ctypes.c_long.in_dll(self.libcuda, name).value


class Launches:
    """Each launch so far, as the kernel, its number of programs, and the case that it was in."""

    def __init__(self, driver, patch):
        self.log = []
        self.case = {}
        run = triton.JITFunction.run

        def logged(function, *arguments, **options):
            before = driver.counter("launches")
            kernel = run(function, *arguments, **options)
            assert driver.counter("launches") == before + 1
            case = {**self.case, "module": function.fn.__module__.rpartition(".")[2]}
            self.log.append((kernel, driver.counter("programs_of_last_launch"), case))
            return kernel

        patch.setattr(triton.JITFunction, "run", logged)

    def kernels(self):
        """What each kernel uses, with the first case that launched it."""
        first = {kernel.hash: (kernel, case) for kernel, _, case in reversed(self.log)}
        return [describe(kernel) | case for kernel, case in first.values()]


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(dump, text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]\.|cp\.async\.cg", ptx)),
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.|tcgen05\.mma)", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def launch_layers(launches, dtype, layouts):
    for layout in layouts:
        for size in ((8, 12), (41, 17), (1, 33)):
            launches.case |= {"dtype": str(dtype), "last": layout == torch.channels_last}
            for check in layer_checks(CPU, dtype, layout, size):
                launches.case |= {"size": size, "check": check.name}
                check.results()


def launch_inference(launches, patch):
    """What the Detector launches by default: float16 convolutions, a stem's too, and the heads."""
    launches.case |= {"dtype": "torch.float16", "last": True, "size": (8, 12), "check": "inference"}
    image = torch.zeros(1, 8, 12, 4, dtype=torch.float16).permute(0, 3, 1, 2)
    x = ops.fold(ops.Conv(3, 16, 3, 2), torch.float16)(image[:, :3])
    layer = ops.fold(ops.Conv(16, 64, 3), torch.float16)
    with patch.context() as tiles:
        for tile in (conv.Tile(128, 64), conv.Tile(16, 32)):
            tiles.setattr(conv, "tiles_to_try", lambda *job, tile=tile: [tile])
            layer(x)
    layer_checks(CPU, torch.float16, torch.channels_last, (8, 12))[-1].results()


def check_relaunching(driver, launches):
    """Batch norm's second call skips Triton's lookup, unless it needs another variant."""
    norm = torch.nn.BatchNorm2d(96)
    for offset, lookups in ((0, 0), (1, 2)):
        x = torch.zeros(6 * 96 + offset, dtype=torch.float16)[offset:].view(1, 2, 3, 96)
        before = driver.counter("launches"), len(launches.log)
        norm_silu(x.permute(0, 3, 1, 2), norm)
        assert (driver.counter("launches") - 2, len(launches.log) - lookups) == before


def launch_every_generation(driver, launches, patch):
    layer_cases = {
        75: [(torch.float16, BOTH_LAYOUTS)],
        80: [],
        86: [(torch.float32, BOTH_LAYOUTS)],
        90: [(torch.bfloat16, BOTH_LAYOUTS), (torch.float64, BOTH_LAYOUTS)],
        100: [(torch.float16, [torch.channels_last])],
        120: [(torch.float16, [torch.channels_last])],
    }
    patch.setattr(_native, "has_tensor_cores", lambda tensor: driver.architecture >= 80)
    for architecture, cases in layer_cases.items():
        driver.architecture = launches.case["architecture"] = architecture
        relaunch.compiled_kernels.clear()
        for dtype, layouts in cases:
            launch_layers(launches, dtype, layouts)
        if architecture >= 80:
            launch_inference(launches, patch)
    print(json.dumps(launches.kernels()))
    check_relaunching(driver, launches)


def launch_network(launches, patch):
    patch.setattr(conv, "_processor_count", lambda device: H100_PROCESSORS)
    engine = TorchEngine(IVYOLO(ModelConfig(["a"], rotated=True)), 640, CPU, torch.float16)
    launches.log.clear()  # of folding, which blends three numbers
    output = engine.network(engine.prepare(torch.zeros(1, 512, 640, 4, dtype=torch.uint8)))
    output.decode(torch.zeros(1, 3000, dtype=torch.int64))
    kernels = launches.kernels()
    assert not [kernel for kernel in kernels if kernel["stack"] and kernel["module"] == "conv"]
    small = sum(programs <= 40 for _, programs, _ in launches.log)
    print(f"{len(launches.log)} launches of {len(kernels)} kernels; {small} of 40 blocks or fewer")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", action="store_true")
    options = parser.parse_args()
    patch = pytest.MonkeyPatch()
    with tempfile.TemporaryDirectory() as folder, ops.use_backend("fused"):
        driver = StubDriver(folder)
        triton.runtime.driver.set_active(driver)
        launches = Launches(driver, patch)
        pretend_gpu(patch)
        if options.network:
            launch_network(launches, patch)
        else:
            launch_every_generation(driver, launches, patch)


if __name__ == "__main__":
    main()
