"""A schedule as native steps, with its weights packed and its buffers placed in an arena."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivyolo import ops
from ivyolo.imaging.preparation import BLANK
from ivyolo.inference.engine import Limits
from ivyolo.inference.plan.arena import LINE, Buffer, place, round_up
from ivyolo.inference.plan.lowering import FilterStep, LayerStep, Schedule, Slice
from ivyolo.inference.plan.quantization import quantize_weight
from ivyolo.model import ModelConfig
from ivyolo.ops import _native
from ivyolo.ops._cpu_conv import GROUP, WORD, pack_weights, pad_to_groups


class PackedWeights(NamedTuple):
    weights: Tensor
    scales: Tensor
    biases: Tensor


class WeightCache:
    """Lets the programs for several shapes share one copy of each filter's weights."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Tensor, PackedWeights]] = {}  # unpacked, and packed

    def packed(self, step: FilterStep) -> PackedWeights:
        """A resized graph has the very weights that were packed before, and a new trace copies."""
        node = step.node
        if node.out.name not in self._by_name:
            self._by_name[node.out.name] = node.weight, _pack(step)
        weight, known = self._by_name[node.out.name]
        if weight is node.weight:
            return known
        packed = _pack(step)
        return known if all(map(torch.equal, known, packed)) else packed


class Result(NamedTuple):
    """The boxes that NMS kept in one image, best first."""

    boxes: np.ndarray  # [N, 5]
    scores: np.ndarray
    labels: np.ndarray
    candidate_count: int
    interrupted_threads: int  # how many lost their core to other work


class Program:
    """Runs one image of one shape. It holds no state, so threads may share it."""

    def __init__(self, schedule: Schedule, config: ModelConfig, weights: WeightCache) -> None:
        self._schedule, self._config, self._weights = schedule, config, weights
        self._native = _native.load("cpu").plan
        self._constants: list[Any] = []  # what the steps point to
        self._anchor_count = sum(level.height * level.width for level in schedule.class_logits)

        # First in the arena is what must outlast a step: the logits, and the lists of pixels.
        self.arena_size = 0
        for levels in (schedule.class_logits, schedule.box_logits):
            for buffer in levels:  # end to end, so that they are one table with a row an anchor
                buffer.start = self._reserve(buffer.size)
        self._pixel_lists = {
            (level, radius): self._reserve(4 * (1 + step.out.height * step.out.width))
            for step, level, radius in schedule.sparse
        }
        self.arena_size = place(_lifetimes(schedule), self.arena_size)

        steps = [self._native.Input(out=schedule.image.destination(1 / 255), blank=BLANK)]
        for step in schedule.dense:
            steps.append(self._filter(step) if isinstance(step, FilterStep) else self._layer(step))
        steps.append(self._candidates())
        for step, level, radius in schedule.sparse:
            steps.append(self._filter(step, self._pixel_lists[level, radius]))
        steps.append(self._boxes())
        # One native call, unless there are layers that run in torch.
        self._segments: list[Any] = []
        for in_torch, group in itertools.groupby(steps, lambda step: isinstance(step, LayerStep)):
            run = list(group)
            self._segments += run if in_torch else [self._native.Steps(run)]

    def run(self, image: np.ndarray, limits: Limits, arena: np.ndarray, threads: int) -> Result:
        """``image`` is contiguous uint8 ``[h, w, 4]``, no larger than the plan's shape.

        ``arena`` holds at least ``arena_size`` bytes.
        """
        classes = len(self._config.names)
        confidences = np.full(classes, limits.confidence, np.float32)
        max_candidates = min(limits.max_candidates, self._anchor_count * classes)
        max_kept = min(limits.max_kept, max_candidates)
        boxes = np.empty((max_kept, 5), np.float32)
        scores = np.empty(max_kept, np.float32)
        labels = np.empty(max_kept, np.int64)
        for segment in self._segments:
            if isinstance(segment, LayerStep):
                _run_in_torch(segment, torch.from_numpy(arena))
                continue
            outcome = segment.run(
                threads=threads,
                arena=arena.ctypes.data,
                image=image.ctypes.data,
                image_height=image.shape[0],
                image_width=image.shape[1],
                confidences=confidences.ctypes.data,
                iou=limits.iou,
                max_candidates=max_candidates,
                max_kept=max_kept,
                class_agnostic=limits.class_agnostic,
                boxes=boxes.ctypes.data,
                scores=scores.ctypes.data,
                labels=labels.ctypes.data,
            )
        kept = outcome.kept
        return Result(
            boxes[:kept],
            scores[:kept],
            labels[:kept],
            outcome.candidates,
            outcome.interrupted_threads,
        )

    def _reserve(self, size: int) -> int:
        start = self.arena_size
        self.arena_size = round_up(start + size, LINE)
        return start

    def _filter(self, step: FilterStep, pixel_list: int | None = None) -> Any:
        node, residual = step.node, step.residual
        packed = self._weights.packed(step)
        self._constants.append(packed)
        out = step.out.destination()
        if residual:  # its zero level is taken off with the output's
            levels = residual.buffer.levels
            out.zero -= levels.zero * levels.scale * out.scale
        return self._native.Filter(
            kind=getattr(self._native.FilterKind, node.kind),
            sources=[_view(source) for source in step.sources],
            kernel_size=node.kernel_size,
            stride=node.stride,
            groups=step.out.channels // GROUP,
            weights=packed.weights.data_ptr(),
            scales=packed.scales.data_ptr(),
            biases=packed.biases.data_ptr(),
            activation=getattr(self._native.Activation, node.activation),
            residual=_view(residual) if residual else None,
            residual_scale=residual.buffer.levels.scale if residual else 1.0,
            out=out,
            pixel_list=pixel_list,
        )

    def _layer(self, step: LayerStep) -> Any:
        """Shuffle attention has a native step. Any other layer stays as it is."""
        module, out = step.node.module, step.writes[0]
        if type(module) is not ops.ShuffleAttention or step.node.outputs[0].channels % GROUP:
            return step
        names = "channel_weight", "channel_bias", "spatial_weight", "spatial_bias"
        parameters = [getattr(module, name).detach().contiguous() for name in names]
        self._constants.append(parameters)
        return self._native.Attention(
            x=step.reads[0].origin,
            out=out.origin,
            parameters=[parameter.data_ptr() for parameter in parameters],
            channels=out.channels,
            pixels=out.height * out.width,
            width=len(parameters[0]),
            eps=module.eps,
        )

    def _levels(self) -> list[Any]:
        levels, first_anchor = [], 0
        for logits, stride in zip(self._schedule.class_logits, self._config.strides, strict=True):
            levels.append(
                self._native.Level(
                    first_anchor=first_anchor,
                    height=logits.height,
                    width=logits.width,
                    stride=stride,
                )
            )
            first_anchor += logits.height * logits.width
        return levels

    def _candidates(self) -> Any:
        levels, logits = self._levels(), self._schedule.class_logits[0]
        return self._native.Candidates(
            logits=logits.start,
            anchors=self._anchor_count,
            channels=logits.channels,
            classes=len(self._config.names),
            neighbourhoods=[
                self._native.Neighbourhood(level=levels[level], radius=radius, pixel_list=offset)
                for (level, radius), offset in self._pixel_lists.items()
            ],
        )

    def _boxes(self) -> Any:
        logits = self._schedule.box_logits[0]
        return self._native.Boxes(
            logits=logits.start,
            channels=logits.channels,
            bins=self._config.bins,
            rotated=self._config.rotated,
            levels=self._levels(),
        )


def _lifetimes(schedule: Schedule) -> dict[Buffer, tuple[int, int]]:
    """The first and last step at which each buffer is in use, the logits aside."""
    lifetimes = {schedule.image: (0, 0)}
    steps = [*schedule.dense, *(sparse.step for sparse in schedule.sparse)]
    for index, step in enumerate(steps, start=1):
        for buffer in (*step.reads, *step.writes):
            lifetimes[buffer] = lifetimes.get(buffer, (index, index))[0], index
    for buffer in (*schedule.class_logits, *schedule.box_logits):
        del lifetimes[buffer]
    return lifetimes


def _lead(source: Slice) -> int:
    """The channels before a slice that share its first word. They get weights of zero."""
    return source.start % (WORD // source.buffer.dtype.itemsize)


def _view(source: Slice) -> Any:
    lead = _lead(source)
    words = round_up((lead + source.channels) * source.buffer.dtype.itemsize, WORD) // WORD
    return source.buffer.view(source.start - lead, words, source.upsampled)


def _pack(step: FilterStep) -> PackedWeights:
    """The sources' levels move into the scales and biases: the kernels sum what is stored."""
    node, first = step.node, step.sources[0].buffer
    in_bytes = first.dtype == torch.uint8
    weight, scales = node.weight, torch.ones(len(node.weight))
    if node.kind == "max_pool":
        scales = scales * first.levels.scale
        return _padded(torch.empty(0), scales, -scales * first.levels.zero)

    if in_bytes and not node.is_weighted_sum:
        weight, scales = quantize_weight(weight)
    if node.kind == "depthwise":
        levels = torch.tensor([source.buffer.levels for source in step.sources])
        weight = weight * levels[:, 0, None, None]
        offsets = weight.sum((2, 3)) @ levels[:, 1]
        packed = pack_weights([weight.flatten(1)[..., None, None]])
    else:
        scales = scales * first.levels.scale
        offsets = weight.sum((1, 2, 3)) * first.levels.zero
        parts = (weight if in_bytes else weight.to(first.dtype)).split(
            [source.channels for source in step.sources], dim=1
        )
        packed = pack_weights(
            [
                functional.pad(part, (0, 0, 0, 0, _lead(source), 0))
                for part, source in zip(parts, step.sources, strict=True)
            ]
        )
    return _padded(packed, scales, node.bias - offsets * scales)


def _padded(weights: Tensor, scales: Tensor, biases: Tensor) -> PackedWeights:
    return PackedWeights(weights, pad_to_groups(scales), pad_to_groups(biases))


def _run_in_torch(step: LayerStep, arena: Tensor) -> None:
    node = step.node
    inputs = [
        buffer.tensor(arena, value.channels)
        for buffer, value in zip(step.reads, node.reads, strict=True)
    ]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for buffer, result in zip(step.writes, node.call(inputs), strict=True):
            stored = buffer.tensor(arena, buffer.channels)
            stored[:, : result.shape[1]] = result
            stored[:, result.shape[1] :] = 0
