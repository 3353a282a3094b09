"""Replaying the whole training step as a CUDA graph, so that the GPU never waits for Python."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo._support.cuda_graphs import CaptureError, GraphPool
from ivyolo.imaging.images import Size
from ivyolo.ops import tuning
from ivyolo.ops._backend import current_backend
from ivyolo.training.render import RawBatch
from ivyolo.training.schedule import MOMENTUM
from ivyolo.training.step import TrainStep

_SUBJECT = "training step"
_GRAPH = "graph"
_FEWEST_TARGET_SLOTS = 32
# A share of the largest change that the step makes. A kernel that the graph has missed gives far
# more, and sums in another order far less.
_TOLERANCE = 0.1


class GraphedStep:
    """Called like the :class:`TrainStep` that it wraps, with batches of one size on one canvas.

    Steps are eager during warm-up, since a graph would fix the momentum. Then a captured step is
    compared with an eager one, for result and time, and replayed from there on if it wins. Targets
    are padded to a power of two, with a graph for each. After any failure, all steps are eager.
    """

    def __init__(self, step: TrainStep) -> None:
        self._step, self._device = step, step.group.device
        self._pool = GraphPool(self._device)
        self._inputs: dict[int, list[RawBatch]] = {}  # what each graph reads, by its target slots
        self._is_warm = False
        # None until that has been decided. The reference ops wait for the host.
        self.replays: bool | None = False if current_backend() == "reference" else None

    def __call__(
        self, batches: Sequence[RawBatch], canvas: Size, rate: float, momentum: float
    ) -> Tensor:
        self._step.set_schedule(rate, momentum)
        batches = [batch.to(self._device) for batch in batches]
        if momentum != MOMENTUM or self.replays is False:
            return self._step.update(batches, canvas)
        if not self._is_warm:
            with self._pool.on_stream():
                losses = self._step.update(batches, canvas)
            self._is_warm = bool(losses.isfinite().all())  # skipped steps would agree trivially
            return losses.clone()
        try:
            if self.replays is None:
                self.replays = self._graph_wins(batches, canvas)
            if self.replays:
                return self._replay(batches, canvas)
        except (CaptureError, torch.OutOfMemoryError) as error:
            tuning.report_fallback(_SUBJECT, str(error))
            self._step.abandon()
        self.replays = False
        self._pool.clear()
        self._inputs.clear()
        return self._step.update(batches, canvas)

    def _replay(self, batches: Sequence[RawBatch], canvas: Size) -> Tensor:
        most_targets = max(batch.labels.shape[1] for batch in batches)
        slots = max(_FEWEST_TARGET_SLOTS, 1 << (most_targets - 1).bit_length())
        padded = [_pad_targets(batch, slots) for batch in batches]
        if slots not in self._pool:
            inputs = [RawBatch._make(map(torch.zeros_like, batch)) for batch in padded]
            self._pool.capture(slots, lambda: self._step.update(inputs, canvas))
            self._inputs[slots] = inputs
        for graph_input, batch in zip(self._inputs[slots], padded, strict=True):
            for target, source in zip(graph_input, batch, strict=True):
                target.copy_(source)
        return self._pool.replay(slots).clone()

    def _graph_wins(self, batches: Sequence[RawBatch], canvas: Size) -> bool:
        """Try both ways on these batches, and undo the steps. Only the timing is remembered."""
        eager = functools.partial(self._step.update, batches, canvas)
        graph = functools.partial(self._replay, batches, canvas)
        if fault := tuning.fault_of(lambda: self._effects(graph), self._effects(eager), _TOLERANCE):
            tuning.report_fallback(_SUBJECT, fault)
            return False
        if current_backend() == "fused":
            return True
        parameters = sum(p.numel() for p in self._step.model.parameters() if p.requires_grad)
        images = f"{len(batches)} x {len(batches[0].labels)} images of {canvas[0]} x {canvas[1]}"
        key = f"{_SUBJECT}: {parameters} parameters, {images}, {self._step.dtype}"
        ways = {tuning.TORCH: _for_timing(eager), _GRAPH: _for_timing(graph)}
        with self._step.undone():
            return tuning.choose(self._device, key, lambda: ways, 0, tuning.wall_time) == _GRAPH

    def _effects(self, take_step: Callable[[], Tensor]) -> list[Tensor]:
        """A step's losses, and its changes by kind: to the weights, the momenta and so on."""
        with self._step.undone() as before:
            losses = take_step()
            changes = defaultdict(list)
            for name, tensor in self._step.changing_tensors().items():
                kind = re.split(r"[./]", name)[-1]
                changes[kind].append((tensor - before[name]).flatten())
        return [losses, *map(torch.cat, changes.values())]


def _for_timing(take_step: Callable[[], Tensor]) -> tuning.Candidate:
    """A candidate with no results to compare, since each of its steps starts from new weights."""

    def candidate() -> list[Tensor]:
        take_step()
        return []

    return candidate


def _pad_targets(batch: RawBatch, slots: int) -> RawBatch:
    missing = slots - batch.labels.shape[1]
    return batch._replace(
        boxes=functional.pad(batch.boxes, (0, 0, 0, missing)),
        labels=functional.pad(batch.labels, (0, missing)),
    )
