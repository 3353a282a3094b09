"""One size's graph from another's, which is far quicker than tracing again."""

import functools
from dataclasses import replace
from typing import Any

from torch import nn

from ivyolo import ops
from ivyolo.inference.plan.graph import FeatureMap, Filter, Graph, Node, Value, map_leaves
from ivyolo.ops._hooks import can_bypass

_PLAIN_MODULES = nn.Sequential, nn.ModuleList, nn.Identity, nn.Conv2d, nn.BatchNorm2d, nn.ReLU


def is_resizable(model: nn.Module, graph: Graph) -> bool:
    """Whether ``model`` gives the nodes of ``graph`` at any size whose sides are multiples of 32.

    That is known only of ivyolo's own modules. A user's code may ask a map for its size.
    """
    return all(
        (type(module) in _PLAIN_MODULES or type(module).__module__.startswith("ivyolo."))
        and can_bypass(module)
        for module in model.modules()
    ) and all(_keeps_proportions(node, graph.image) for node in graph.nodes)


def _keeps_proportions(node: Node, image: FeatureMap) -> bool:
    if not isinstance(node, Filter):
        return type(node.module) is ops.ShuffleAttention
    return node.stride <= 2 and 32 * node.out.height >= image.height


def resized(graph: Graph, height: int, width: int) -> Graph:
    """``graph`` for an image of this size. The two share their weights."""

    @functools.cache
    def scaled(old: FeatureMap) -> FeatureMap:
        stride = graph.image.height // old.height
        return replace(old, height=height // stride, width=width // stride)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        return Value(tuple(replace(part, map=scaled(part.map)) for part in leaf.parts))

    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Filter):
            inputs, residual = map_leaves(moved, (node.inputs, node.residual))
            nodes.append(replace(node, inputs=inputs, residual=residual, out=scaled(node.out)))
        else:
            args, kwargs = map_leaves(moved, (node.args, node.kwargs))
            outputs = [scaled(output) for output in node.outputs]
            nodes.append(replace(node, args=args, kwargs=kwargs, outputs=outputs))
    logits = map_leaves(moved, (graph.class_logits, graph.box_logits))
    return Graph(scaled(graph.image), nodes, *logits)
