"""A network as a list of nodes over feature maps.

Concatenation, slicing and upsampling are not nodes. They only change which parts of which maps a
node reads, so they cost nothing when the plan runs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

Activation = Literal["none", "relu", "silu"]


@dataclass(eq=False)
class FeatureMap:
    """What one node writes. It is named after the module that makes it."""

    name: str
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Part:
    """Consecutive channels of a map, perhaps upsampled 2x by nearest neighbour."""

    map: FeatureMap
    start: int
    channels: int
    upsampled: bool = False


@dataclass(frozen=True)
class Value:
    """A tensor of the forward pass: its parts, concatenated along the channels."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, feature_map: FeatureMap) -> "Value":
        return cls((Part(feature_map, 0, feature_map.channels),))

    @property
    def channels(self) -> int:
        return sum(part.channels for part in self.parts)

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        first = self.parts[0]
        return first.map.height << first.upsampled, first.map.width << first.upsampled

    @property
    def whole_map(self) -> FeatureMap | None:
        """The map that this value is, if it is exactly one."""
        first = self.parts[0].map
        return first if self == Value.of(first) else None

    def narrow(self, start: int, channels: int) -> "Value":
        parts = []
        for part in self.parts:
            low, high = max(start, 0), min(start + channels, part.channels)
            if low < high:
                parts.append(replace(part, start=part.start + low, channels=high - low))
            start -= part.channels
        return Value(tuple(parts))


@dataclass(eq=False)
class Filter:
    """``out = activation(filter(inputs) + bias) + residual``, padded by ``kernel_size // 2``.

    A convolution has one input and the weight ``[out, in, k, k]``. A depthwise filter sums over
    its inputs, with the weight ``[channels, inputs, k, k]``; at size 1 it stands for scaling, batch
    norm and weighted sums. A max-pool's weight, ``[channels, 1, k, k]``, only gives its size.
    """

    kind: Literal["convolution", "depthwise", "max_pool"]
    inputs: list[Value]
    weight: Tensor
    bias: Tensor
    out: FeatureMap
    stride: int = 1
    activation: Activation = "none"
    residual: Value | None = None

    @classmethod
    def weighted_sum(cls, inputs: list[Value], weights: Tensor, out: FeatureMap) -> "Filter":
        """``weights`` broadcasts to ``[channels, inputs]``."""
        weight = weights.float().expand(out.channels, len(inputs))[..., None, None]
        return cls("depthwise", inputs, weight, torch.zeros(out.channels), out)

    @property
    def kernel_size(self) -> int:
        return self.weight.shape[3]

    @property
    def is_weighted_sum(self) -> bool:
        return self.kind == "depthwise" and self.kernel_size == self.stride == 1

    @property
    def reads(self) -> list[Value]:
        return self.inputs if self.residual is None else [*self.inputs, self.residual]

    @property
    def outputs(self) -> list[FeatureMap]:
        return [self.out]


@dataclass(eq=False)
class Layer:
    """A module that is called as it is. Its feature-map arguments are held as values."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[FeatureMap]

    @property
    def reads(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the module on one tensor for each of ``reads``."""
        remaining = iter(inputs)
        args, kwargs = map_leaves(
            lambda leaf: next(remaining) if isinstance(leaf, Value) else leaf,
            (self.args, self.kwargs),
        )
        return list(leaves(self.module(*args, **kwargs)))


Node = Filter | Layer


@dataclass
class Graph:
    image: FeatureMap  # red, green, blue and infrared, in 0..1
    nodes: list[Node]
    class_logits: list[Value]  # for each level
    box_logits: list[Value]

    @property
    def reads(self) -> list[Value]:
        """Every use of a value, the network's outputs included."""
        by_nodes = [value for node in self.nodes for value in node.reads]
        return [*by_nodes, *self.class_logits, *self.box_logits]

    def use_counts(self) -> Counter[FeatureMap]:
        return Counter(part.map for value in self.reads for part in value.parts)


def leaves(tree: Any) -> Iterator[Any]:
    """The items of nested lists, tuples and dicts."""
    if isinstance(tree, list | tuple | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(child)
    else:
        yield tree


def map_leaves(function: Any, tree: Any) -> Any:
    """A copy of nested lists, tuples and dicts with ``function`` applied to each item."""
    if type(tree) is dict:
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, child) for child in tree)
    return function(tree)
