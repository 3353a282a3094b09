"""Measuring the ranges of a network's activations, which int8 inference needs."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ivyolo.data.dataset import PairedDataset
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.preparation import network_input, pack
from ivyolo.inference.plan.graph import FeatureMap
from ivyolo.inference.plan.reference import ReferenceNetwork
from ivyolo.inference.plan.tracing import Traceable
from ivyolo.model import IVYOLO

log = logging.getLogger(__name__)

CALIBRATION_PAIRS = 64


def calibrate(
    model: IVYOLO, dataset: PairedDataset, image_size: int
) -> dict[str, tuple[float, float]]:
    """Each feature map's extremes over up to 64 pairs, spread evenly through ``dataset``."""

    def images() -> Iterator[np.ndarray]:
        count = min(len(dataset), CALIBRATION_PAIRS)
        for index in np.linspace(0, len(dataset) - 1, count).round().astype(int).tolist():
            try:
                sample = dataset[index]
            except BrokenImageError as error:
                log.warning("Left out of the calibration: %s", error)
                continue
            yield pack(sample.visible, sample.infrared)

    return activation_ranges(model, images(), image_size)


@torch.no_grad()
def activation_ranges(
    model: IVYOLO, images: Iterable[np.ndarray], image_size: int
) -> dict[str, tuple[float, float]]:
    """Each feature map's extremes over packed uint8 images ``[H, W, 4]``, by the map's name."""
    network = ReferenceNetwork(Traceable.for_int8(model).example)
    ranges: dict[str, tuple[float, float]] = {}

    def observe(feature_map: FeatureMap, x: Tensor) -> None:
        low, high = x.permute(0, 2, 3, 1).aminmax()
        if not (low.isfinite() and high.isfinite()):
            raise InputError(f"{feature_map.name} gives values that are not finite")
        before = ranges.get(feature_map.name, (0.0, 0.0))
        ranges[feature_map.name] = min(before[0], float(low)), max(before[1], float(high))

    for packed in images:
        x = network_input(torch.from_numpy(packed)[None], image_size, torch.float32)
        network(x[:, :3], x[:, 3:], observe)
    if not ranges:
        raise InputError("no pair could be read, so there is nothing to calibrate on")
    return ranges
