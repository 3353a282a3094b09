"""Install the committed project in each way that the manual offers, outside the checkout.

    python -m tests.installs [CASE ...]

Each case runs ``ivyolo doctor`` and a short ``ivyolo demo``. Cases that need the same torch share
an environment, from which each removes its ivyolo, since torch is what takes long. This
downloads several versions of torch, so it is not part of the tests. ``CPU_TORCH`` holds pip's
arguments for a CPU-only torch.
"""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
CPU_TORCH = os.environ.get("CPU_TORCH", "torch --index-url https://download.pytorch.org/whl/cpu")

# What to install, the torch to install before it, and the environment's changes.
CASES = {
    "wheel-oldest-torch": ("*.whl", "torch==2.11.*", {}),
    "wheel-newest-torch": ("*.whl", "torch", {}),
    "wheel-cpu-torch": ("*.whl", CPU_TORCH, {}),
    "source-archive": ("*.tar.gz", CPU_TORCH, {}),
    "git": ("git", CPU_TORCH, {}),
    "no-compiler": ("*.tar.gz", CPU_TORCH, {"CXX": "no-such-compiler", "IVYOLO_KERNELS": "0"}),
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def build(folder):
    """The wheel is built from the source archive, and that from a clean clone."""
    run("git", "clone", ROOT, folder / "clone")
    venv.create(folder / "tools", with_pip=True)
    run(folder / "tools/bin/pip", "install", "build")
    run(folder / "tools/bin/python", "-m", "build", "--outdir", folder / "dist", folder / "clone")


@functools.cache
def environment(torch, built):
    """A new environment that holds only ``torch`` and what that needs."""
    folder = Path(tempfile.mkdtemp(dir=built))
    venv.create(folder, with_pip=True)
    run(folder / "bin/pip", "install", "--no-compile", *shlex.split(torch))
    return folder


def check(name, built):
    pattern, torch, changes = CASES[name]
    source = f"git+{ROOT.as_uri()}" if pattern == "git" else next((built / "dist").glob(pattern))
    folder = environment(torch, built)
    pip, ivyolo = folder / "bin/pip", folder / "bin/ivyolo"
    start = time.monotonic()
    run(pip, "install", "--no-compile", "--no-cache-dir", source, env=os.environ | changes)
    seconds = time.monotonic() - start

    with tempfile.TemporaryDirectory() as elsewhere:
        report = run(ivyolo, "doctor", cwd=elsewhere)
        assert "mAP50" in run(ivyolo, "demo", "--epochs=1", cwd=elsewhere)
    assert ("install a C++ compiler" in report) == bool(changes), report
    assert ("  ok  " in report) != bool(changes), report
    assert any(folder.glob("lib/*/site-packages/ivyolo/py.typed"))
    version = next(line for line in report.splitlines() if line.startswith("torch"))
    print(f"ok  {name}: {version}, installed in {seconds:.0f} s", flush=True)
    run(pip, "uninstall", "--yes", "ivyolo")


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= CASES.keys():
        sys.exit(f"{__doc__}\nCases: {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as temporary:
        build(Path(temporary))
        for case in sys.argv[1:] or CASES:
            check(case, Path(temporary))
