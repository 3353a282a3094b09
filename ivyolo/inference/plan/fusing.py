"""Merging batch norms, activations and sums into the filters that feed them."""

from dataclasses import replace

import torch

from ivyolo.inference.plan.graph import FeatureMap, Filter, Graph, Node


def fuse(graph: Graph) -> Graph:
    """A merged node takes the place and the output of the weighted sum that ends it."""
    uses = graph.use_counts()
    nodes: dict[Node, None] = {}  # an ordered set
    mergeable: dict[FeatureMap, Filter] = {}
    for node in graph.nodes:
        index = 0
        while isinstance(node, Filter) and node.is_weighted_sum and index < len(node.inputs):
            source = node.inputs[index].whole_map
            producer = mergeable.get(source) if source else None
            if producer and (merged := _merge(producer, node, index)):
                del nodes[producer]
                node, index = merged, 0
            else:
                index += 1
        nodes[node] = None
        if isinstance(node, Filter) and node.kind != "max_pool" and uses[node.out] == 1:
            mergeable[node.out] = node
    return replace(graph, nodes=list(nodes))


def _merge(producer: Filter, total: Filter, index: int) -> Filter | None:
    """One node for both, if there is one. ``producer`` makes input ``index`` of ``total``."""
    if producer.residual or total.residual:
        return None
    scale = total.weight[:, index, 0, 0]
    others = [i for i in range(len(total.inputs)) if i != index]
    if producer.activation == "none" and (producer.is_weighted_sum or not others):
        weight = producer.weight * scale[:, None, None, None]
        return replace(
            producer,
            inputs=producer.inputs + [total.inputs[i] for i in others],
            weight=torch.cat((weight, total.weight[:, others]), dim=1) if others else weight,
            bias=producer.bias * scale + total.bias,
            activation=total.activation,
            out=_renamed(total.out, producer),
        )
    plain_sum = total.activation == "none" and (total.weight == 1).all() and not total.bias.any()
    if len(others) == 1 and plain_sum:
        return replace(
            producer, residual=total.inputs[others[0]], out=_renamed(total.out, producer)
        )
    return None


def _renamed(out: FeatureMap, producer: Filter) -> FeatureMap:
    """Checkpoints store int8 ranges under these names, and a convolution's is the most stable."""
    out.name = producer.out.name
    return out
