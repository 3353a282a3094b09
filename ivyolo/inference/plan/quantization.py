"""int8: activations as unsigned bytes by tensor, and weights as signed bytes by output channel.

    value = (level - zero) * scale

This is the scheme of Jacob et al. 2018, "Quantization and Training of Neural Networks for
Efficient Integer-Arithmetic-Only Inference", and of ONNX's QuantizeLinear.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ivyolo.errors import InputError
from ivyolo.inference.plan.graph import FeatureMap, Graph

Ranges = Mapping[str, tuple[float, float]]  # each feature map's lowest and highest value, by name


class Levels(NamedTuple):
    """How a map's values are stored. The default leaves them as they are."""

    scale: float = 1.0
    zero: int = 0

    @classmethod
    def spanning(cls, low: float, high: float) -> "Levels":
        """The 256 levels that cover a range. One of them is exactly 0, for padding."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max(high - low, 1e-6) / 255
        return cls(scale, round(-low / scale))


def activation_levels(graph: Graph, ranges: Ranges) -> dict[FeatureMap, Levels]:
    """The levels of each map that a node reads. The logits stay in float32.

    Maps that are concatenated share their levels, so that a convolution has one input scale.
    """
    values = [value for node in graph.nodes for value in node.reads]
    groups = {part.map: {part.map} for value in values for part in value.parts}
    for value in values:
        joined = set().union(*(groups[part.map] for part in value.parts))
        groups.update(dict.fromkeys(joined, joined))

    known = {**ranges, graph.image.name: (0.0, 1.0)}
    if missing := [feature_map.name for feature_map in groups if feature_map.name not in known]:
        raise InputError(
            f"int8 needs the ranges of the network's activations, and has none for {missing[0]}."
            " Add them with `ivyolo calibrate WEIGHTS DATA --out FILE`"
        )
    return {
        feature_map: Levels.spanning(
            min(known[member.name][0] for member in group),
            max(known[member.name][1] for member in group),
        )
        for feature_map, group in groups.items()
    }


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight as int8, and each output channel's scale."""
    scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / 127
    return (weight / scales[:, None, None, None]).round().to(torch.int8), scales
