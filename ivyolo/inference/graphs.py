"""Replaying a function of one tensor as a CUDA graph."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivyolo.inference.engine import Selection

MOST_SHAPES = 8


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    source: Tensor
    result: Selection


class GraphCache:
    """Calls ``function(tensor on the device, setting)`` with one transfer each way.

    A shape and setting are captured when they come for the second time, so a stream of odd sizes
    captures nothing, and the first call has warmed up the kernels. The latest MOST_SHAPES are kept,
    in one memory pool: a result is copied out before any other graph can overwrite it.
    """

    def __init__(self, function: Callable[[Tensor, Any], Selection], device: torch.device) -> None:
        self._function, self._device = function, device
        self._graphs: OrderedDict[Hashable, _Graph | None] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, tensor: Tensor, setting: Hashable) -> Selection:
        key = tensor.shape, setting
        with self._lock, torch.cuda.device(self._device.index):
            if key not in self._graphs:
                result = self._function(tensor.to(self._device), setting).cpu()
                self._graphs[key] = None
                if len(self._graphs) > MOST_SHAPES:
                    self._graphs.popitem(last=False)
                return result
            self._graphs.move_to_end(key)
            entry = self._graphs[key] = self._graphs[key] or self._capture(tensor, setting)
            entry.source.copy_(tensor, non_blocking=True)
            entry.graph.replay()
            return entry.result.cpu()

    def _capture(self, tensor: Tensor, setting: Hashable) -> _Graph:
        source, graph = tensor.to(self._device, copy=True), torch.cuda.CUDAGraph()
        pool = next((entry.graph.pool() for entry in self._graphs.values() if entry), None)
        # Libraries set themselves up on a stream's first use, which cannot be captured.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._function(source, setting)
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = self._function(source, setting)
        return _Graph(graph, source, result)
