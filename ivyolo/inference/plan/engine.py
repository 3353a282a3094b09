"""The Detector's engine on the CPU."""

import threading
from collections import deque

import numpy as np
import torch
from torch import Tensor

from ivyolo.imaging.preparation import padded, resize
from ivyolo.inference.engine import Engine, Limits, Output, Selection
from ivyolo.inference.plan.arena import allocate
from ivyolo.inference.plan.lowering import lower
from ivyolo.inference.plan.program import Program, Result, WeightCache
from ivyolo.inference.plan.quantization import Ranges
from ivyolo.inference.plan.reference import ReferenceNetwork
from ivyolo.inference.plan.threads import ThreadBudget
from ivyolo.inference.plan.tracing import Traceable


class ReferenceEngine(Engine):
    """The plan's graph in plain PyTorch. With ``ranges`` it is the reference for int8."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, network: Traceable, image_size: int, ranges: Ranges | None = None) -> None:
        self.names, self.rotated = network.config.names, network.config.rotated
        self.image_size = image_size
        self._network, self._ranges = network, ranges

    def network(self, images: Tensor) -> Output:
        graph = self._network.graph(*images.shape[2:])
        predictions = ReferenceNetwork(graph, self._ranges)(images[:, :3], images[:, 3:])
        boxes = predictions.boxes()
        return Output(
            predictions.class_logits.sigmoid(),
            lambda anchors: boxes.take_along_dim(anchors[..., None], dim=1),
        )


class PlanEngine(ReferenceEngine):
    """Runs each image through a plan made for its shape, with maps stored as ``storage``.

    uint8 stands for int8 inference, and needs ``ranges``. Images go one at a time, which keeps
    the maps in the cache.
    """

    def __init__(
        self, network: Traceable, image_size: int, storage: torch.dtype, ranges: Ranges | None
    ) -> None:
        super().__init__(network, image_size, ranges)
        self.storage = storage
        self._weights = WeightCache()
        # The long side is fixed, so the shapes are few.
        self._programs: dict[tuple[int, int], Program] = {}
        self._planning = threading.Lock()
        self._idle_arenas: deque[np.ndarray] = deque()  # one for each thread that calls at once
        self._threads = ThreadBudget()

    def __call__(self, packed: Tensor, limits: Limits) -> Selection:
        images = packed.numpy()
        if max(images.shape[1:3]) != self.image_size:
            images = resize(packed, self.image_size).permute(0, 2, 3, 1).numpy()
        program = self._program(padded(images.shape[1]), padded(images.shape[2]))
        results = [self._run(program, image, limits) for image in np.ascontiguousarray(images)]
        return _as_selection(results)

    def _program(self, height: int, width: int) -> Program:
        with self._planning:
            if (height, width) not in self._programs:
                schedule = lower(self._network.graph(height, width), self.storage, self._ranges)
                program = Program(schedule, self._network.config, self._weights)
                self._programs[height, width] = program
            return self._programs[height, width]

    def _run(self, program: Program, image: np.ndarray, limits: Limits) -> Result:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = allocate(program.arena_size)
        if len(arena) < program.arena_size:
            arena = allocate(program.arena_size)
        with self._threads.take() as threads:
            result = program.run(image, limits, arena, threads)
        self._threads.report(threads, result.interrupted_threads)
        self._idle_arenas.append(arena)
        return result


def _as_selection(results: list[Result]) -> Selection:
    shape = len(results), max(len(result.scores) for result in results)
    boxes = np.zeros((*shape, 5), np.float32)
    scores = np.zeros(shape, np.float32)
    labels = np.full(shape, -1, np.int64)
    for index, result in enumerate(results):
        count = len(result.scores)
        boxes[index, :count] = result.boxes
        scores[index, :count] = result.scores
        labels[index, :count] = result.labels
    counts = np.array([result.candidate_count for result in results], np.int64)
    return Selection._make(map(torch.from_numpy, (boxes, scores, labels, counts)))
