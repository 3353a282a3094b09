"""A graph run in plain PyTorch: the plan's oracle, and what calibration and int8 export run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo.inference.plan.graph import FeatureMap, Filter, Graph, Layer, Value
from ivyolo.inference.plan.quantization import Levels, Ranges, activation_levels, quantize_weight
from ivyolo.model.head import Predictions, by_anchor
from ivyolo.ops.anchors import anchor_points


class ReferenceNetwork(nn.Module):
    """Called like ``IVYOLO``, at any batch and image size.

    With ``ranges`` it is the int8 network: activations and weights are rounded to their levels,
    and the arithmetic is float32. In an ONNX export that rounding becomes QuantizeLinear and
    DequantizeLinear, which runtimes turn into integer arithmetic. ``symmetric`` replaces the plan's
    unsigned activations by signed ones with a zero point of 0, the only kind that TensorRT takes.
    """

    def __init__(self, graph: Graph, ranges: Ranges | None = None, symmetric: bool = False) -> None:
        super().__init__()
        self._symmetric = symmetric
        self._graph = graph
        self._levels = {} if ranges is None else activation_levels(graph, ranges)
        self.nodes = nn.ModuleList(
            node.module if isinstance(node, Layer) else _Filter(node, self._levels)
            for node in graph.nodes
        )

    def forward(
        self,
        visible: Tensor,
        infrared: Tensor,
        observe: Callable[[FeatureMap, Tensor], None] | None = None,
    ) -> Predictions:
        """``observe`` is shown each map before it is rounded."""
        graph, uses = self._graph, self._graph.use_counts()
        maps: dict[FeatureMap, Tensor] = {}

        def store(feature_map: FeatureMap, x: Tensor) -> None:
            if observe:
                observe(feature_map, x)
            maps[feature_map] = self._rounded(x, feature_map)

        def read(value: Value) -> Tensor:
            pieces = []
            for part in value.parts:
                x = maps[part.map]
                if part.channels != part.map.channels:
                    x = x[:, part.start : part.start + part.channels]
                pieces.append(functional.interpolate(x, scale_factor=2.0) if part.upsampled else x)
                uses[part.map] -= 1
                if not uses[part.map]:
                    del maps[part.map]
            x = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
            # This changes no value, but a runtime looks for levels right before a convolution.
            return x if value.whole_map else self._rounded(x, value.parts[0].map)

        store(graph.image, torch.cat((visible, infrared), dim=1))
        for node, module in zip(graph.nodes, self.nodes, strict=True):
            inputs = [read(value) for value in node.reads]
            if isinstance(node, Layer):  # which may change its input in place
                results = node.call([x.clone() for x in inputs])
            else:
                results = [module(inputs)]
            for feature_map, x in zip(node.outputs, results, strict=True):
                store(feature_map, x)

        strides = [graph.image.height // value.size[0] for value in graph.class_logits]
        return Predictions(
            by_anchor([read(value) for value in graph.class_logits]),
            by_anchor([read(value) for value in graph.box_logits]),
            anchor_points(visible.shape[2:], strides, visible.device),
        )

    def _rounded(self, x: Tensor, feature_map: FeatureMap) -> Tensor:
        levels = self._levels.get(feature_map)
        if levels is None:
            return x
        if not self._symmetric:
            return _quantized(x, levels, torch.uint8)
        extent = levels.scale * max(levels.zero, 255 - levels.zero)
        return _quantized(x, Levels(extent / 127), torch.int8)


class _Filter(nn.Module):
    weight: Tensor
    scales: Tensor | None
    bias: Tensor

    def __init__(self, node: Filter, levels: dict[FeatureMap, Levels]) -> None:
        super().__init__()
        self._node = node
        in_int8 = levels and node.kind != "max_pool" and not node.is_weighted_sum
        weight, scales = quantize_weight(node.weight) if in_int8 else (node.weight, None)
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("bias", node.bias.contiguous())

    def forward(self, inputs: list[Tensor]) -> Tensor:
        node, weight = self._node, self.weight
        padding = node.kernel_size // 2
        if node.kind == "max_pool":
            y = functional.max_pool2d(inputs[0], node.kernel_size, node.stride, padding)
        elif node.is_weighted_sum:
            y = self.bias[:, None, None]
            for index in range(len(node.inputs)):
                y = inputs[index] * weight[:, index] + y
        else:
            if self.scales is not None:
                weight = _dequantized_weight(weight, self.scales)
            groups = len(weight) if node.kind == "depthwise" else 1
            y = functional.conv2d(inputs[0], weight, self.bias, node.stride, padding, groups=groups)
        if node.activation != "none":
            y = getattr(functional, node.activation)(y)
        return y if node.residual is None else y + inputs[-1]


def _onnx(
    operator: str, inputs: tuple[Tensor, ...], dtype: torch.dtype, **attributes: Any
) -> Tensor:
    return torch.onnx.ops.symbolic(operator, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


def _quantized(x: Tensor, levels: Levels, dtype: torch.dtype) -> Tensor:
    """``x`` rounded to the nearest value that ``dtype`` holds at these levels."""
    if not torch.onnx.is_in_onnx_export():
        bounds = torch.iinfo(dtype)
        return torch.fake_quantize_per_tensor_affine(
            x, levels.scale, levels.zero, bounds.min, bounds.max
        )
    scale, zero = torch.tensor(levels.scale), torch.tensor(levels.zero, dtype=dtype)
    quantized = _onnx("QuantizeLinear", (x, scale, zero), dtype)
    return _onnx("DequantizeLinear", (quantized, scale, zero), torch.float32)


def _dequantized_weight(weight: Tensor, scales: Tensor) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return weight * scales[:, None, None, None]
    zeros = torch.zeros(len(scales), dtype=torch.int8)
    return _onnx("DequantizeLinear", (weight, scales, zeros), torch.float32, axis=0)
