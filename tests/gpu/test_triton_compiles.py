"""The Triton kernels through the real compiler, with no GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.backends import ROOT

SHARED_MEMORY = 48 * 1024  # what every generation gives without being asked


@pytest.mark.parametrize(
    ("architecture", "dtypes"),
    [(75, ["float16"]), (86, ["float32"]), (90, ["bfloat16", "float64"])],
)
def test_kernels_compile_well(architecture, dtypes):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_triton", str(architecture), *dtypes]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout)

    convolves = "16" in dtypes[0]
    assert len({(kernel["module"], kernel["name"]) for kernel in kernels}) == 13 + convolves
    for kernel in kernels:
        assert kernel["size"] == [8, 12], f"another image size recompiled {kernel}"
        assert kernel["shared"] <= SHARED_MEMORY, kernel
        assert not kernel["atomics"], kernel
        if kernel["dtype"] != "torch.float64":
            assert kernel["stack"] == 0, kernel
            assert kernel["vector_loads"] or not kernel["last"], kernel
