"""Choosing the device and the precision."""

import torch

from ivyolo.errors import InputError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device named, or else the best there is: CUDA, then Apple's GPU, then the CPU."""
    if name is None or name == "auto":
        gpu = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
        name = gpu or "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name} cannot be used: {str(error).splitlines()[0]}") from None


def choose_dtype(precision: str, device: torch.device, training: bool) -> torch.dtype:
    """The type named, or for ``auto`` the 16-bit one that this hardware computes faster."""
    if precision in PRECISIONS:
        return PRECISIONS[precision]
    if precision != "auto":
        names = ", ".join([*PRECISIONS] if training else [*PRECISIONS, "int8"])
        raise InputError(f"precision must be auto, {names}, not {precision!r}")
    if device.type == "cuda":
        # float16 has more digits, and bfloat16 the range that gradients need.
        wide = training and torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if wide else torch.float16
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    usable = native and torch.backends.mkldnn.is_available()
    uncapped = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if usable and uncapped else torch.float32
