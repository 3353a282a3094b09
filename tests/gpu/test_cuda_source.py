"""The CUDA source: under the sanitizers on the CPU, and through nvcc for every default GPU."""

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
    flags = ["-O1", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    sources = [*SHIM_SOURCE, ROOT / "tests/gpu/shim/exercise.cpp"]
    subprocess.run(["c++", *flags, *SHIM_FLAGS, *sources, "-o", program], check=True)
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    prefix = fixed if subprocess.run([*fixed, "true"], capture_output=True).returncode == 0 else []
    result = subprocess.run([*prefix, program], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout, result.stderr) == (0, "right\n", "")


@pytest.mark.skipif(
    not (shutil.which("nvcc") or os.environ.get("IVYOLO_CUDA") == "1"), reason="no nvcc"
)
def test_kernels_compile_with_no_stack_or_spills(tmp_path):
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    gpus = [f"sm_{number}" for number in (75, 80, 87, 90, 100, 120) if f"sm_{number}" in known]
    command = [
        "nvcc",
        "-std=c++17",
        "-O3",
        "--fmad=false",
        "-DIVYOLO_EXACT_ROUNDING",
        f"-gencode=arch=compute_75,code=[{','.join(gpus)}]",  # as setup.py does
        "-Xptxas=-v",
        "-Werror=all-warnings",
        f"-I{ROOT}/kernels",
        "-fatbin",
        ROOT / "kernels/cuda/kernels.cu",
        f"--output-file={tmp_path / 'kernels'}",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", result.stderr)
    assert len(usage) == 14 * len(gpus)
    assert set(usage) == {("0", "0")}, result.stderr
