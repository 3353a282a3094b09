"""The Triton kernels through the real compiler and launcher, with no GPU.

The stub driver refuses a kernel that needs more than the 48 KB of shared memory that all GPUs give.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.gpu.backends import ROOT


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "tests.gpu.compile_triton"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


def test_every_kernel_in_the_source_is_launched(kernels):
    written = {
        (path.stem, name)
        for path in (ROOT / "ivyolo/ops/_triton").glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
        if path.stem != "common"
    }
    assert {(kernel["module"], kernel["name"]) for kernel in kernels} == written


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 100, 120])
def test_kernels_compile_well(kernels, architecture):
    kernels = [kernel for kernel in kernels if kernel["architecture"] == architecture]
    convolutions = [kernel for kernel in kernels if kernel["module"] == "conv"]
    assert any(k["dtype"] == "torch.float16" for k in convolutions) == (architecture >= 80)
    assert all(kernel["tensor_cores"] for kernel in convolutions)
    for kernel in kernels:
        assert kernel["size"] == [8, 12], f"another image size recompiled {kernel}"
        assert not kernel["atomics"], kernel
        if kernel["dtype"] != "torch.float64":
            # CUDA's sine and cosine keep an array on the stack, for angles above 100,000.
            assert kernel["stack"] <= (40 if kernel["name"] == "_decode_kernel" else 0), kernel
            assert kernel["vector_loads"] or not kernel["last"], kernel
