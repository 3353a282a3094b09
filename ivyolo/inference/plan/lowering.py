"""From a graph to a schedule: which buffers each step reads and writes, and in which order.

Where a kernel cannot read a value as it lies, a step that copies it is put in.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ivyolo.inference.plan.arena import Buffer, round_up
from ivyolo.inference.plan.graph import FeatureMap, Filter, Graph, Layer, Value
from ivyolo.inference.plan.quantization import Levels, Ranges, activation_levels
from ivyolo.ops._cpu_conv import GROUP


class Slice(NamedTuple):
    buffer: Buffer
    start: int
    channels: int
    upsampled: bool = False


@dataclass(eq=False)
class FilterStep:
    node: Filter  # for its settings and weights
    sources: list[Slice]
    out: Buffer
    residual: Slice | None = None

    @property
    def reads(self) -> list[Buffer]:
        return [piece.buffer for piece in (*self.sources, self.residual) if piece]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(eq=False)
class LayerStep:
    """Its buffers hold float32."""

    node: Layer
    reads: list[Buffer]
    writes: list[Buffer]


class SparseStep(NamedTuple):
    """A step of a box branch, which is needed only within ``radius`` pixels of a candidate."""

    step: FilterStep
    level: int
    radius: int


@dataclass
class Schedule:
    image: Buffer
    dense: list[FilterStep | LayerStep] = field(default_factory=list)
    sparse: list[SparseStep] = field(default_factory=list)  # these run once candidates are known
    class_logits: list[Buffer] = field(default_factory=list)  # for each level, in float32
    box_logits: list[Buffer] = field(default_factory=list)


def lower(graph: Graph, dtype: torch.dtype, ranges: Ranges | None = None) -> Schedule:
    """Feature maps are stored as ``dtype``. For uint8, ``ranges`` gives their levels."""
    levels = activation_levels(graph, ranges or {}) if dtype == torch.uint8 else {}
    return _Lowering(graph, dtype, levels).schedule


class _Lowering:
    def __init__(self, graph: Graph, dtype: torch.dtype, levels: dict[FeatureMap, Levels]) -> None:
        self._dtype, self._levels = dtype, levels
        image = graph.image
        self.schedule = Schedule(
            Buffer(image.channels, image.height, image.width, dtype, levels.get(image, Levels()))
        )
        self._buffers = {image: self.schedule.image}
        uses = graph.use_counts()
        outputs = [value.whole_map for value in graph.class_logits + graph.box_logits]
        # Logits that nothing else reads are written straight in float32.
        self._direct = {
            node.out
            for node in graph.nodes
            if isinstance(node, Filter)
            and node.out in outputs
            and uses[node.out] == 1
            and node.residual is None
        }
        for node in graph.nodes:
            if isinstance(node, Filter):
                self._add_filter(node)
            else:
                self._add_layer(node)
        self.schedule.class_logits = [self._in_float32(value) for value in graph.class_logits]
        self.schedule.box_logits = [self._in_float32(value) for value in graph.box_logits]
        for level, logits in enumerate(self.schedule.box_logits):
            self._make_sparse(level, logits)

    def _buffer_for(self, feature_map: FeatureMap, wide: bool = False) -> Buffer:
        return Buffer(
            round_up(feature_map.channels, GROUP),
            feature_map.height,
            feature_map.width,
            torch.float32 if wide else self._dtype,
            Levels() if wide else self._levels.get(feature_map, Levels()),
        )

    def _slices(self, value: Value) -> list[Slice]:
        return [
            Slice(self._buffers[part.map], part.start, part.channels, part.upsampled)
            for part in value.parts
        ]

    def _add_filter(self, node: Filter) -> None:
        if node.kind == "convolution":
            sources = self._slices(node.inputs[0])
        else:
            sources = [self._in_groups(value) for value in node.inputs]
        sources = [self._with_halo(source, node) for source in sources]
        residual = self._in_groups(node.residual) if node.residual else None
        out = self._buffers[node.out] = self._buffer_for(node.out, wide=node.out in self._direct)
        self.schedule.dense.append(FilterStep(node, sources, out, residual))

    def _add_layer(self, node: Layer) -> None:
        reads = [self._in_float32(value) for value in node.reads]
        writes = [self._buffer_for(output, wide=True) for output in node.outputs]
        self.schedule.dense.append(LayerStep(node, reads, writes))
        for output, written in zip(node.outputs, writes, strict=True):
            self._buffers[output] = self._buffer_for(output)
            self._copy([Slice(written, 0, output.channels)], self._buffers[output])

    def _in_groups(self, value: Value) -> Slice:
        """The value as one slice that can be read a group of channels at a time."""
        slices = self._slices(value)
        return slices[0] if _is_in_groups(slices) else self._copy(slices)

    def _in_float32(self, value: Value) -> Buffer:
        if (whole := value.whole_map) in self._direct:
            return self._buffers[whole]
        out = Buffer(round_up(value.channels, GROUP), *value.size, torch.float32)
        return self._copy(self._slices(value), out).buffer

    def _with_halo(self, source: Slice, reader: Filter) -> Slice:
        radius, lowest = reader.kernel_size // 2, reader.kind == "max_pool"
        if not radius:
            return source
        if source.upsampled or (source.buffer.halo and source.buffer.halo_is_lowest != lowest):
            source = self._copy([source])
        source.buffer.halo = max(source.buffer.halo, radius)
        source.buffer.halo_is_lowest = lowest
        return source

    def _copy(self, slices: list[Slice], out: Buffer | None = None) -> Slice:
        """Join ``slices`` in ``out``, by default a new buffer of their own type and levels."""
        first, channels = slices[0], sum(piece.channels for piece in slices)
        height, width = (
            first.buffer.height << first.upsampled,
            first.buffer.width << first.upsampled,
        )
        if out is None:
            stored = round_up(channels, GROUP)
            out = Buffer(stored, height, width, first.buffer.dtype, first.buffer.levels)
        node = Filter.weighted_sum([], torch.ones(1), FeatureMap("", channels, height, width))
        if _is_in_groups(slices):
            node.weight = torch.ones(channels, 1, 1, 1)
        else:
            node.kind, node.weight = "convolution", torch.eye(channels)[..., None, None]
        self.schedule.dense.append(FilterStep(node, slices, out))
        return Slice(out, 0, channels)

    def _make_sparse(self, level: int, logits: Buffer) -> None:
        """Walk back from a level's box logits, for as long as nothing else needs the maps."""
        schedule, buffer, radius = self.schedule, logits, 0
        chain: list[SparseStep] = []
        others = [buffer for sparse in schedule.sparse for buffer in sparse.step.reads]
        others += schedule.class_logits
        while buffer not in others and not any(buffer in step.reads for step in schedule.dense):
            step = next((step for step in schedule.dense if buffer in step.writes), None)
            if not isinstance(step, FilterStep):
                break
            schedule.dense.remove(step)
            chain.insert(0, SparseStep(step, level, radius))
            if len(step.reads) > 1 or step.node.stride > 1 or step.sources[0].upsampled:
                break
            buffer, radius = step.reads[0], radius + step.node.kernel_size // 2
        schedule.sparse += chain


def _is_in_groups(slices: list[Slice]) -> bool:
    first = slices[0]
    return len(slices) == 1 and first.start % GROUP == 0 and first.buffer.channels % GROUP == 0
