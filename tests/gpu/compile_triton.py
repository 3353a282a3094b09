"""Compile what the launchers would launch on one GPU generation, and print what it uses as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from ivyolo import ops
from ivyolo.cli import doctor_checks as doctor
from tests.gpu.backends import pretend_gpu


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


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
        "shared": kernel.metadata.shared,
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]\.|cp\.async\.cg", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main():
    launched, run = {}, triton.JITFunction.run

    def only_compile(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        launched.setdefault(kernel.hash, (kernel, {"module": self.fn.__module__, **case}))

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = only_compile
    pretend_gpu(pytest.MonkeyPatch())
    for dtype in (getattr(torch, name) for name in sys.argv[2:]):
        for layout in (torch.contiguous_format, torch.channels_last):
            for size in ((8, 12), (41, 17), (1, 33)):
                case = {"dtype": str(dtype), "last": layout == torch.channels_last, "size": size}
                for _, function, inputs in doctor.layer_checks(
                    torch.device("cpu"), dtype, layout, size
                ):
                    with ops.use_backend("fused"):
                        doctor.results_of(function, inputs)
    print(json.dumps([describe(kernel) | case for kernel, case in launched.values()]))


if __name__ == "__main__":
    main()
