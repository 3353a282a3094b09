"""The layer ops and the drop-in layers, beside eager PyTorch, torch.compile and a plain copy."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bench.race import OURS, Entry, Options, Race
from ivyolo import ops
from ivyolo.ops.reference import layers as reference

# The network's own shape at batch 1, one that it does not have, and its own at batch 16.
WIDE = [(1, 32, 128, 160), (6, 96, 34, 44), (16, 64, 64, 80)]
POOLED = [(1, 80, 16, 20), (6, 96, 34, 44), (16, 80, 20, 20)]
DEEP = [(1, 160, 16, 20), (6, 96, 34, 44), (16, 160, 20, 20)]
COMPILED = 1  # compiling takes long, so only this shape of the three is compiled
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


class Cross(ops.WeightedFusion):
    def __init__(self) -> None:
        super().__init__(2)

    def forward(self, *maps: Tensor) -> tuple[Tensor, Tensor]:
        return ops.cross_fusion(*maps, self.weights)


class Pool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.pyramid_max_pool(x)


class Subject(NamedTuple):
    shapes: list[tuple[int, ...]]
    inputs: int
    build: Callable[[int], nn.Module]  # from the number of channels
    is_op: bool = True


SUBJECTS = {
    "weighted fusion": Subject(WIDE, 2, lambda c: ops.WeightedFusion(2)),
    "cross fusion": Subject(WIDE, 3, lambda c: Cross()),
    "pyramid max-pool": Subject(POOLED, 1, lambda c: Pool()),
    "shuffle attention": Subject(DEEP, 1, ops.ShuffleAttention),
    "BiFusion": Subject(WIDE, 2, ops.BiFusion, is_op=False),
    "ShuffleSPP": Subject(DEEP, 1, lambda c: ops.ShuffleSPP(c, c), is_op=False),
}


def with_norms_folded(layer: nn.Module) -> nn.Module:
    """The peer of a folded layer: torch's own folding of each batch norm."""
    layer = copy.deepcopy(layer)
    for block in layer.modules():
        if isinstance(block, ops.Conv):
            block.conv = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
            block.norm = nn.Identity()
    return layer


def layer_race(
    options: Options, name: str, layout: str, mode: str, dtype: torch.dtype, size: int
) -> Iterator[Race]:
    """``mode`` is forward, with backward, or folded."""
    subject, device, backward = SUBJECTS[name], options.device, mode == "with backward"
    shape, place = subject.shapes[size], {"memory_format": LAYOUTS[layout]}
    layer = subject.build(shape[1]).to(device, dtype, **place).train(backward)
    maps = [torch.randn(shape).to(device, dtype, **place) for _ in range(subject.inputs)]
    inputs = [*(x.requires_grad_(backward) for x in maps), *layer.parameters()]
    with torch.no_grad():
        grads = [torch.randn_like(out) for out in tree_leaves(layer(*maps))]

    def call(function: Callable, backend: str) -> list[Tensor]:
        with ops.use_backend(backend), torch.set_grad_enabled(backward):
            results = function(*maps)
        results = results if isinstance(results, tuple) else (results,)
        return torch.autograd.grad(results, inputs, grads)[: len(maps)] if backward else results

    expected = call(layer, "reference")
    ours = ops.fold(layer) if mode == "folded" else layer
    peer = with_norms_folded(layer) if mode == "folded" else layer
    calls = {
        OURS: functools.partial(call, ours, "auto"),
        "eager": functools.partial(call, peer, "reference"),
    }
    if size == COMPILED and not options.quick:
        torch.compiler.reset()
        compiled = torch.compile(peer, fullgraph=True, dynamic=False)
        calls["torch.compile"] = functools.partial(call, compiled, "reference")

    # The peers stay in 16 bits, where our reference would widen.
    with mock.patch.object(reference, "acc_dtype", lambda x: x.dtype):
        # In bfloat16 one rounding can move a maximum, and so its whole gradient.
        tolerance = 1e-2 if dtype == torch.float32 else 0.3 if backward else 2e-2
        for contender, function in calls.items():
            for result, truth in zip(function(), expected, strict=True):
                assert (result - truth).float().norm() <= tolerance * truth.float().norm(), (
                    contender
                )
        if subject.is_op and not backward:
            moved = sum(tensor.numel() for tensor in (*maps, *grads))
            calls["copy"] = torch.zeros(moved // 2, dtype=dtype, device=device).clone
        yield Race(f"{name}, {layout}, {mode}", calls, f"{list(shape)} {dtype}", rounds=5)


def entries(options: Options) -> Iterator[Entry]:
    for name, subject in SUBJECTS.items():
        cases = [(layout, mode) for mode in ("forward", "with backward") for layout in LAYOUTS]
        cases += [("channels-last", "folded")] * (not subject.is_op)
        for layout, mode in cases:
            for dtype in (torch.float32, torch.bfloat16):
                for size in range(3):
                    races = functools.partial(layer_race, options, name, layout, mode, dtype, size)
                    usual = layout == "channels-last" and mode == "forward" and size == COMPILED
                    headline = usual and subject.is_op and dtype == torch.bfloat16
                    yield Entry("layers", f"{name}, {layout}, {mode}", races, headline)
