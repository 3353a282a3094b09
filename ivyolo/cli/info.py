"""``ivyolo info``."""

import dataclasses
import json
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from ivyolo.cli.options import Device, ImageSize, Json

if TYPE_CHECKING:
    from ivyolo import IVYOLO, Detector

_TIMING_SECONDS = 0.5  # for each precision


def info(
    weights: Annotated[Path, Argument(help="A checkpoint.")],
    image_size: ImageSize = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Print a checkpoint's settings, parameters and GFLOP, and time it on this machine."""
    import torch

    from ivyolo import Detector
    from ivyolo._support.devices import choose_device, choose_dtype
    from ivyolo.imaging.preparation import fitted, padded
    from ivyolo.model.checkpoint import Checkpoint
    from ivyolo.model.input_settings import check_image_size
    from ivyolo.ops import _cpu_conv

    checkpoint = Checkpoint.load(weights)
    size = check_image_size(checkpoint.image_size if image_size is None else image_size)
    width, height = fitted(checkpoint.source_size or (640, 512), size)
    place = choose_device(device)
    default = str(choose_dtype("auto", place, training=False)).removeprefix("torch.")
    precisions = list(dict.fromkeys(("float32", default)))
    if place.type == "cpu" and checkpoint.activation_ranges and _cpu_conv.supports(torch.uint8):
        precisions.append("int8")

    report: dict[str, Any] = {
        **dataclasses.asdict(checkpoint.model.config),
        "image_size": checkpoint.image_size,
        "source_size": checkpoint.source_size,
        **checkpoint.input_settings.to_json(),
        "int8_ranges": bool(checkpoint.activation_ranges),
        "parameters": sum(parameter.numel() for parameter in checkpoint.model.parameters()),
        "measured_at": f"{width}x{height}",
        "gflop": round(_flops(checkpoint.model, padded(height), padded(width)) / 1e9, 2),
        "device": f"cpu, {torch.get_num_threads()} threads" if place.type == "cpu" else str(place),
    }
    for precision in precisions:
        seconds = _median_seconds(Detector(checkpoint, size, place, precision), height, width)
        report[f"{precision}_ms"] = round(1e3 * seconds, 2)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        for name, value in report.items():
            print(f"{name:14}{json.dumps(value, ensure_ascii=False)}")


def _flops(model: "IVYOLO", height: int, width: int) -> int:
    """Of the convolutions in a full forward pass. A multiply-add counts as two."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from ivyolo import ops

    with torch.no_grad(), ops.use_backend("reference"), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, height, width), torch.zeros(1, 1, height, width))
    return counter.get_total_flops()


def _median_seconds(detector: "Detector", height: int, width: int) -> float:
    """From two arrays of noise to boxes, after the calls that compile and capture."""
    import numpy as np

    random = np.random.default_rng(0)
    visible = random.integers(0, 256, (height, width, 3), np.uint8)
    infrared = random.integers(0, 256, (height, width), np.uint8)

    def seconds() -> float:
        start = time.perf_counter()
        detector(visible, infrared, homography=False, warn_truncated=False)
        return time.perf_counter() - start

    for _ in range(3):
        seconds()
    times = [seconds() for _ in range(3)]
    while sum(times) < _TIMING_SECONDS:
        times.append(seconds())
    return statistics.median(times)
