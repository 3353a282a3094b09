"""What is built on this machine, whether each kernel is right here, and what each GPU chooses."""

import platform
from collections import defaultdict
from collections.abc import Iterable
from importlib import metadata

import numpy as np
import torch

from ivyolo import __version__, ops
from ivyolo._support.devices import choose_dtype
from ivyolo.cli.doctor_checks import CONVOLUTION, Check, box_checks, layer_checks, plan_checks
from ivyolo.inference.detector import Detector
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.ops import _native, tuning

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_TOLERANCES = tuning.TOLERANCES | {torch.uint8: tuning.TOLERANCES[torch.bfloat16]}
_LAYOUTS = torch.contiguous_format, torch.channels_last


def examine(with_choices: bool) -> bool:
    """Print the findings. False if a kernel that is there fails or gives a wrong result."""
    torch.manual_seed(0)
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"ivyolo {__version__}")
    for package in ("torch", "triton", "onnxscript", "onnxruntime"):
        print(f"{package} {_version(package)}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        built = "not built" if _native.problem("cuda") else "built"
        print(f"No CUDA device. The CUDA extension is {built}; no GPU kernel is checked.")

    print(f"\ncpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    healthy = _check_kernels(torch.device("cpu"), layers="cpu", boxes="cpu")
    for index in range(gpus):
        device = torch.device("cuda", index)
        print(f"\n{device}: {torch.cuda.get_device_name(device)}", flush=True)
        healthy &= _check_kernels(device, layers="triton", boxes="cuda")
        if with_choices:
            _use_the_default_network(device)
            healthy &= print_choices(device)
    return healthy


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _check_kernels(device: torch.device, layers: _native.Family, boxes: _native.Family) -> bool:
    problems = {family: _native.problem(family, device.index) for family in (layers, boxes)}
    for problem in filter(None, problems.values()):
        print(f"  MISSING  {problem}. Until then ivyolo works, but more slowly.")

    checks: dict[str, list[tuple[torch.dtype, Check]]] = defaultdict(list)
    if not problems[layers]:
        for dtype in _DTYPES:
            for layout in _LAYOUTS:
                for check in layer_checks(device, dtype, layout):
                    checks[check.name].append((dtype, check))
        if CONVOLUTION not in checks:
            print(f"  none     {CONVOLUTION}: no kernel for this processor, so torch's is used")
        for dtype, check in plan_checks().items() if device.type == "cpu" else ():
            checks[check.name].append((dtype, check))
    if not problems[boxes]:
        checks |= {check.name: [(torch.float32, check)] for check in box_checks(device)}

    healthy = True
    for name, cases in checks.items():
        faults = [
            (dtype, fault) for dtype, check in cases if (fault := check.fault(_TOLERANCES[dtype]))
        ]
        if faults:
            dtype, fault = faults[0]
            print(f"  FAILED   {name} ({_names([dtype])}): {fault}", flush=True)
            healthy = False
        else:
            print(f"  ok       {name} ({_names(dtype for dtype, _ in cases)})", flush=True)
    return healthy


def _names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes))


def _use_the_default_network(device: torch.device) -> None:
    """Make the choices that detecting in a 640 x 512 pair needs, and one that training does."""
    print("  Trying our paths against torch's. The first time takes minutes.", flush=True)
    detector = Detector(IVYOLO(ModelConfig(["object"])), device=device)
    visible = np.random.default_rng(0).integers(256, size=(512, 640, 3), dtype=np.uint8)
    for _ in range(2):  # the second call tries a graph
        detector(visible, visible[..., 0])

    dtype = choose_dtype("auto", device, training=True)
    x = torch.randn(32, 64, 64, 80, device=device).contiguous(memory_format=torch.channels_last)
    with torch.autocast(device.type, dtype):
        ops.Conv(64, 64).to(device)(x)


def print_choices(device: torch.device) -> bool:
    """List the choices made for a card, with their timings. False if a path failed its trial."""
    choices = tuning.choices(device)
    print(f"  Choices, with microseconds for each path, kept in {tuning.cache_file(device)}")
    for job, choice in sorted(choices.items()):
        outcomes = [f"{name} {time:g}" for name, time in choice.microseconds.items()]
        outcomes += [f"{name} FAILED ({cause})" for name, cause in choice.failures.items()]
        print(f"  {choice.winner:<12} {job} [{', '.join(outcomes)}]")
    return not any(choice.failures for choice in choices.values())
