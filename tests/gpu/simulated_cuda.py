"""Streams, events and graphs for CPU tensors, to test the code that manages them without a GPU.

A simulated graph keeps the rules that matter: it replays the ops that were captured, on the same
tensors and with the same Python values, and a capture breaks if it reads a value on the host or if
a graph is destroyed during it. It differs in that capturing also runs the ops.
"""

import contextlib
import itertools
import time
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ivyolo._support import cuda_graphs
from ivyolo.inference import graphs
from ivyolo.ops import _native, tuning

DEVICE = torch.device("cpu")
HOST_READS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


class Event:
    def __init__(self, enable_timing=False):
        self.record()

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


class Stream:
    device = DEVICE

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass

    def record_event(self):
        return Event()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.broken = False

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op in HOST_READS:
            self.broken = True
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*arguments, **(options or {}))
        self.calls.append((op, arguments, options or {}, result))
        return result


class Graph:
    def __init__(self, cuda):
        self.cuda = cuda
        self.recorder = None

    def capture_begin(self, pool, capture_error_mode):
        assert not self.cuda.allocator_is_recording, "an earlier capture has not been ended"
        assert self.cuda.current is not self.cuda.default, "the default stream cannot capture"
        self.recorder = self.cuda.recorder = Recorder().__enter__()
        self.cuda.allocator_is_recording = True
        self.cuda.captures.append((self.cuda.current, pool))

    def capture_end(self):
        self.recorder.__exit__(None, None, None)
        self.cuda.recorder = None
        if self.recorder.broken:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.allocator_is_recording = False

    def replay(self):
        self.cuda.replays += 1
        for op, arguments, options, result in self.recorder.calls:
            fresh = op(*arguments, **options)
            for kept, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(kept, torch.Tensor) and not kept.is_set_to(new):
                    kept.copy_(new)

    def reset(self):
        if self.recorder is None:
            return
        self.recorder = None
        self.cuda.destroyed += 1
        if self.cuda.recorder is not None:
            self.cuda.recorder.broken = True

    __del__ = reset


class SimulatedCuda:
    """Stands in for ``torch.cuda``, and counts what is asked of it."""

    def __init__(self):
        self.default = self.current = Stream()
        self.streams = itertools.cycle([Stream() for _ in range(32)])
        self.recorder = None
        self.allocator_is_recording = False
        self.captures = []  # the stream and the memory pool of each
        self.replays = 0
        self.destroyed = 0
        self.card = "Simulated GPU"

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def end_recording(self, index, pool):
        if not self.allocator_is_recording:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.allocator_is_recording = False

    def install(self, monkeypatch):
        replacements = {
            "Stream": lambda device, priority=0: Stream() if priority else next(self.streams),
            "Event": Event,
            "CUDAGraph": lambda: Graph(self),
            "current_stream": lambda device=None: self.current,
            "stream": self.stream,
            "device": lambda index: contextlib.nullcontext(),
            "graph_pool_handle": object,
            "empty_cache": lambda: None,
            "is_current_stream_capturing": lambda: self.recorder is not None,
            "_sleep": lambda cycles: None,
            "get_device_properties": lambda device: types.SimpleNamespace(
                name=self.card, multi_processor_count=1
            ),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_recording, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda index, pool: None, raising=False)
        empty = torch.empty
        monkeypatch.setattr(
            torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options)
        )
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        # A transfer makes a copy, where `to` would hand a CPU tensor back.
        to = torch.Tensor.to
        monkeypatch.setattr(
            torch.Tensor,
            "to",
            lambda tensor, *where, non_blocking=False, **options: to(
                tensor, *where, **{"copy": non_blocking, **options}
            ),
        )
        monkeypatch.setattr(_native, "problem", lambda family, index=None: None)
        monkeypatch.setattr(cuda_graphs, "_stream_is_taken", {})
        monkeypatch.setattr(cuda_graphs, "_never_destroyed", [])
        monkeypatch.setattr(graphs, "_upload_stream", lambda device: Stream())


def restart_tuning():
    """Forget what a new process would not know."""
    tuning.choices.cache_clear()
    tuning._fingerprint.cache_clear()
    tuning._reported.clear()


@contextlib.contextmanager
def simulation(monkeypatch, cache_folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder))
    cuda = SimulatedCuda()
    cuda.install(monkeypatch)
    restart_tuning()
    try:
        yield cuda
    finally:
        restart_tuning()
