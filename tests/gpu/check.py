"""Build, test and time the GPU code in 500 seconds, with no network.

After each step the report is printed, and written beside one archive of the logs, so a run that is
cut short still leaves both. A test that runs out of time fails the check.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

START = time.monotonic()
ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
DOCTOR = [sys.executable, "-m", "ivyolo", "doctor"]

# Seconds from the start. Stopping a step takes up to GRACE more, which leaves us within 500.
BUILD_DEADLINE = 120
TEST_DEADLINE = 340
BENCHMARK_DEADLINE = 485
GRACE = 5
REHEARSAL_SLOWDOWN = 5  # Triton's interpreter, on the few cores of a machine with no GPU


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: tuple[tuple[str, str], ...] = ()


class Outcome(NamedTuple):
    name: str
    verdict: str  # "passed", "FAILED" or "OUT OF TIME"
    seconds: float
    output: list[str]


def run(step, deadline, logs):
    """Run a step until it ends, or until ``deadline`` on the monotonic clock."""
    log = logs / f"{step.name}.log"
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **dict(step.environment)}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    # Timings taken beside other steps must not decide what later steps, or the user, will run.
    environment["XDG_CACHE_HOME"] = str(logs / f"{step.name}-cache")
    start = time.monotonic()
    with log.open("w") as file:
        job = subprocess.Popen(
            step.command, stdout=file, stderr=file, cwd=ROOT, env=environment, process_group=0
        )
    try:
        verdict = "FAILED" if job.wait(max(deadline - start, 0)) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "OUT OF TIME"
        job.send_signal(signal.SIGINT)  # pytest then prints its failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(GRACE)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)  # the step's own children too
        job.wait()
    output = log.read_text(errors="replace").strip().splitlines()
    return Outcome(step.name, verdict, time.monotonic() - start, output)


class Report:
    def __init__(self, title, folder, logs):
        self.title = title
        self.folder = folder
        self.logs = logs
        self.outcomes = []
        self.skipped = []

    def add(self, outcome):
        self.outcomes.append(outcome)
        text = self.text()
        (self.folder / "report.md").write_text(text)
        with tarfile.open(self.folder / "logs.tar.gz", "w:gz") as archive:
            for path in [*self.logs.glob("*.log"), *self.logs.glob("*-cache/ivyolo/*.json")]:
                archive.add(path, path.relative_to(self.logs))
        print(f"\n{text}", flush=True)

    @property
    def passed(self):
        """Benchmarks fill whatever time is left, so only they may run out of it."""
        return all(
            outcome.verdict == "passed"
            or (outcome.name, outcome.verdict) == ("benchmarks", "OUT OF TIME")
            for outcome in self.outcomes
        )

    def text(self):
        lines = [f"# {self.title}", ""]
        skipped = list(self.skipped)
        for name, verdict, seconds, output in self.outcomes:
            lines.append(f"- {name}: {verdict} in {seconds:.0f} s. {''.join(output[-1:])[:200]}")
            failures = [line for line in output if line.strip().startswith(("FAILED", "ERROR"))]
            lines += [f"  - {line.strip()[:200]}" for line in failures[:5]]
            reasons = {line.split(": ", 1)[-1] for line in output if line.startswith("SKIPPED")}
            skipped += [f"{name}: {reason[:200]}" for reason in sorted(reasons)]
        if skipped:
            lines += ["", "## Skipped", "", *(f"- {line}" for line in skipped)]
        for outcome in self.outcomes:
            if outcome.name == "benchmarks":
                lines += ["", "## Benchmarks", "", *outcome.output]
        return "\n".join(lines) + "\n"


def steps_that_test(device, sanitizer):
    """On the CPU, ``triton`` and ``cuda`` select the interpreter and the shim."""

    def pytest(name, files, selection="", workers=1):
        command = [*PYTEST, *files, "-k", selection]
        if workers > 1 and device == "cuda" and importlib.util.find_spec("xdist"):
            command.append(f"--numprocesses={workers}")  # compiling kernels is most of the time
        return Step(name, command, (("OMP_NUM_THREADS", "2" if device == "cuda" else "1"),))

    gpu_forms = "triton or cuda"
    boxes = [f"tests/ops/test_{name}.py" for name in ("iou", "nms", "assign")]
    network = [f"tests/ops/test_{name}.py" for name in ("folding", "norm", "heads")]
    steps = [
        Step("doctor", DOCTOR),
        pytest("hardware", ["tests/gpu/test_on_hardware.py"]),
        pytest("end-to-end", ["tests/gpu/test_end_to_end.py"], device, workers=3),
        pytest("layers", ["tests/ops/test_layers.py"], gpu_forms, workers=4),
        pytest("network-kernels", network, gpu_forms, workers=3),
        pytest("boxes", boxes, gpu_forms),
        pytest("interface", ["tests/ops/test_interface.py"], device),
    ]
    if device == "cpu":
        launch = [sys.executable, "-m", "tests.gpu.compile_triton", "--network"]
        steps.append(Step("launchers", launch))
    # Without torch's caching each tensor is an allocation of its own, whose ends memcheck can see.
    tools = {"memcheck": (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),), "racecheck": ()}
    for tool, environment in tools.items() if sanitizer or device == "cpu" else ():
        prefix = [sanitizer, f"--tool={tool}", "--error-exitcode=1"] if device == "cuda" else []
        steps.append(Step(tool, [*prefix, *DOCTOR, "--no-choices"], environment))
    return steps


def check(device, report, build_environment):
    slowdown = 1 if device == "cuda" else REHEARSAL_SLOWDOWN

    def run_until(seconds, step):
        return run(step, START + seconds * slowdown, report.logs)

    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    report.add(run_until(BUILD_DEADLINE, Step("build", build, build_environment)))
    if not report.passed:
        return

    sanitizer = shutil.which("compute-sanitizer")
    if device == "cpu" or not sanitizer:
        report.skipped.append("compute-sanitizer: it needs a GPU, and must be on PATH")
    steps = steps_that_test(device, sanitizer)
    with ThreadPoolExecutor(len(steps) if device == "cuda" else os.cpu_count()) as pool:
        for job in as_completed([pool.submit(run_until, TEST_DEADLINE, step) for step in steps]):
            report.add(job.result())

    left = START + BENCHMARK_DEADLINE * slowdown - time.monotonic()
    benchmarks = [sys.executable, "-m", "bench", f"--device={device}"]
    benchmarks += [f"--seconds={left - 15:.0f}"] if device == "cuda" else ["--quick"]
    report.add(run_until(BENCHMARK_DEADLINE, Step("benchmarks", benchmarks)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="take every step on the CPU")
    options = parser.parse_args()
    if options.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", IVYOLO_REHEARSAL="1")

    import torch

    if options.rehearse:
        device, machine = "cpu", "A rehearsal on the CPU"
        build_environment = (("TORCH_CUDA_ARCH_LIST", "9.0"),)
    elif torch.cuda.is_available():
        capability = "{}.{}".format(*torch.cuda.get_device_capability())
        device, machine = "cuda", f"{torch.cuda.get_device_name()} (capability {capability})"
        build_environment = ("IVYOLO_CUDA", "1"), ("TORCH_CUDA_ARCH_LIST", capability)
    else:
        sys.exit("No CUDA device. `make gpu-rehearsal` takes the same steps on the CPU.")
    versions = [f"{name} {metadata.version(name)}" for name in ("torch", "torchvision", "triton")]
    title = ", ".join([machine, f"Python {sys.version.split()[0]}", *versions])

    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as logs:
        report = Report(title, options.out, Path(logs))
        check(device, report, build_environment)
    print(f"The check {'passed' if report.passed else 'FAILED'}. See {options.out / 'report.md'}")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
