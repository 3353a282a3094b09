"""Build, test and time the GPU code within ten minutes and with no network; write a report.

Each step has a share of the time. One that runs out is interrupted, and reported as such.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
OUT = Path(os.environ.get("GPU_REPORT", ROOT / "build/gpu-check")).absolute()
START = time.monotonic()
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
DOCTOR = [sys.executable, "-m", "ivyolo", "doctor"]


def run(name, command, deadline):
    """The name, the verdict and the output's last line. ``deadline`` is seconds from the start."""
    log = OUT / f"{name}.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT) as job,
    ):
        try:
            verdict = "FAILED" if job.wait(START + deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
            job.send_signal(signal.SIGINT)  # pytest then saves what it has
            try:
                job.wait(10)
            except subprocess.TimeoutExpired:
                job.kill()
    print(f"{name}: {verdict}", flush=True)
    return name, verdict, "".join(log.read_text().strip().splitlines()[-1:])


def tests():
    steps = {
        "doctor": DOCTOR,
        "layers": [*PYTEST, "tests/ops/test_layers.py", "-k", "triton or cuda"],
        "convolution": [*PYTEST, "tests/ops/test_folding.py", "-k", "triton or cuda"],
        "boxes": [
            *PYTEST,
            *(f"tests/ops/test_{n}.py" for n in ("iou", "nms", "assign")),
            "-k",
            "cuda",
        ],
        "interface": [*PYTEST, "tests/ops/test_interface.py", "tests/model", "-k", "cuda"],
        "hardware": [*PYTEST, "tests/gpu/test_on_hardware.py", "tests/test_detector.py"],
    }
    for tool in ("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ():
        steps[tool] = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *DOCTOR]
    with ThreadPoolExecutor(len(steps)) as pool:
        return list(pool.map(run, steps, steps.values(), [270] * len(steps)))


def benchmarks():
    for name, selection, deadline in (
        ("bench-pipeline", "not test_layer", 420),
        ("bench-layers", "test_layer and large and not compiled", 460),
        ("bench-small-layers", "test_layer and not large and not compiled", 520),
        ("bench-compiled", "test_layer and compiled", 575),
    ):
        results = OUT / f"{name}.json"
        results.unlink(missing_ok=True)
        options = "--benchmark-quiet", f"--benchmark-json={results}", "-k", f"cuda and {selection}"
        yield run(name, [*PYTEST, "bench", *options], deadline)


def main():
    if not torch.cuda.is_available():
        sys.exit("No CUDA device. `make test` proves the GPU code without one.")
    OUT.mkdir(parents=True, exist_ok=True)
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    os.environ.update(IVYOLO_CUDA="1", TORCH_CUDA_ARCH_LIST=capability)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "-e",
        ".",
    ]
    steps = [run("build", install, 120)]
    if steps[0][1] == "passed":
        steps += [*tests(), *benchmarks()]

    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "triton"))
    lines = [
        f"# {torch.cuda.get_device_name()} (compute capability {capability})\n",
        f"Python {sys.version.split()[0]}, {versions}, CUDA {torch.version.cuda}\n",
        *(f"- {name}: {verdict}. {last_line}" for name, verdict, last_line in steps),
        "\n## Skipped\n",
        *(["- compute-sanitizer: not on PATH"] * (not shutil.which("compute-sanitizer"))),
    ]
    for name, _, _ in steps:
        log = (OUT / f"{name}.log").read_text().splitlines()
        lines += [f"- {line}" for line in log if line.startswith("SKIPPED")]
    if steps[0][1] == "passed":
        from bench.report import load, table_of

        tables, _ = load(path for path in sorted(OUT.glob("*.json")) if path.stat().st_size)
        lines += [f"\n## {name}\n\n{table_of(rows)}" for name, rows in tables.items()]
    (OUT / "report.md").write_text("\n".join(lines) + "\n")
    print(f"Wrote {OUT / 'report.md'}")
    sys.exit(any(verdict == "FAILED" for _, verdict, _ in steps))


if __name__ == "__main__":
    main()
