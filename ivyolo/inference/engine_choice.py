"""Which engine runs a network, given the device and the precision."""

import logging

import torch

from ivyolo._support.devices import choose_device, choose_dtype
from ivyolo.errors import InputError
from ivyolo.inference.engine import Engine
from ivyolo.inference.plan.engine import PlanEngine, ReferenceEngine
from ivyolo.inference.plan.functions import Unsupported
from ivyolo.inference.plan.quantization import Ranges, activation_levels
from ivyolo.inference.plan.tracing import Traceable
from ivyolo.inference.torch_engine import TorchEngine
from ivyolo.model import IVYOLO
from ivyolo.ops import _cpu_conv
from ivyolo.ops._backend import use_kernel

log = logging.getLogger(__name__)


def choose_engine(
    model: IVYOLO,
    image_size: int,
    device: str | torch.device | None,
    precision: str,
    ranges: Ranges,
) -> Engine:
    """The plan on a CPU that has kernels for it, and else torch. ``model`` is left as it is."""
    if precision == "int8":
        return _int8_engine(model, image_size, device, ranges)
    place = choose_device(device)
    dtype = choose_dtype(precision, place, training=False)
    if place.type == "cpu" and _has_kernels(dtype):
        try:
            return PlanEngine(Traceable(model), image_size, dtype, None)
        except Unsupported as reason:
            log.info("This network runs layer by layer, which is slower: %s", reason)
    return TorchEngine(model, image_size, place, dtype)


def _has_kernels(dtype: torch.dtype) -> bool:
    return use_kernel(torch.empty(0, device="cpu")) and _cpu_conv.supports(dtype)


def _int8_engine(
    model: IVYOLO, image_size: int, device: str | torch.device | None, ranges: Ranges
) -> Engine:
    if device not in (None, "auto") and choose_device(device).type != "cpu":
        raise InputError(
            f"int8 runs on the CPU, not on {device}. For TensorRT, use `ivyolo export"
            " --precision int8`"
        )
    network = Traceable.for_int8(model)
    activation_levels(network.example, ranges)  # missing ranges are refused now
    if _has_kernels(torch.uint8):
        return PlanEngine(network, image_size, torch.uint8, ranges)
    if not use_kernel(torch.empty(0, device="cpu")):
        return ReferenceEngine(network, image_size, ranges)
    log.warning("This CPU has no VNNI, so int8 would be slower here. Floating point is used.")
    return choose_engine(model, image_size, "cpu", "auto", ranges)
