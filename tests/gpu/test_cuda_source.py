"""The CUDA source: under the sanitizers on the CPU, and through nvcc for three generations."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from tests.gpu.backends import ROOT, SHIM_FLAGS, SHIM_SOURCE


@pytest.mark.skipif(sys.platform != "linux", reason="needs the sanitizers")
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_kernels_are_clean_under_the_sanitizers(sanitizer, tmp_path):
    program = tmp_path / "exercise"
    flags = "-O1", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"
    sources = *SHIM_SOURCE, ROOT / "tests/gpu/shim/exercise.cpp"
    subprocess.run(["c++", *flags, *SHIM_FLAGS, *sources, "-o", program], check=True)
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    prefix = fixed if subprocess.run([*fixed, "true"], capture_output=True).returncode == 0 else []
    result = subprocess.run([*prefix, program], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout, result.stderr) == (0, "right\n", "")


@pytest.mark.skipif(
    not (shutil.which("nvcc") or os.environ.get("IVYOLO_CUDA") == "1"), reason="no nvcc"
)
@pytest.mark.parametrize("architecture", [75, 86, 90])
def test_kernels_compile_with_no_stack_or_spills(architecture, tmp_path):
    flags = "-std=c++17", "-O3", "--fmad=false", f"-arch=sm_{architecture}", "-Xptxas=-v", "-cubin"
    source = ROOT / "kernels/cuda/kernels.cu"
    command = [
        "nvcc",
        *flags,
        "-DIVYOLO_EXACT_ROUNDING",
        "-Werror=all-warnings",
        f"-I{ROOT}/kernels",
        source,
        "-o",
        tmp_path / "k",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", result.stderr)
    assert len(usage) == 14
    assert set(usage) == {("0", "0")}, result.stderr
