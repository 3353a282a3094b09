"""Capturing CUDA graphs without harm to other graphs, or to the process if a capture fails."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# CUDA allows one capture at a time in a process. Hold this for whatever must not overlap one.
capture_lock = threading.RLock()

_STREAMS_IN_TORCH = 32  # torch hands out the same few streams in turn
_stream_is_taken: dict[torch.cuda.Stream, bool] = {}
_capturing = threading.Event()
_retired: list[tuple[dict[Hashable, Any], torch.cuda.Stream]] = []
_never_destroyed: list[torch.cuda.CUDAGraph] = []


class CaptureError(RuntimeError):
    """A function could not be captured. It can still be run eagerly."""


class GraphPool:
    """CUDA graphs, by key, that share one memory pool and one stream.

    Since they share memory, use or copy a graph's result before replaying another graph.

    Destroying a graph frees the cuBLAS workspace of the stream that it was captured on, which
    other graphs of that stream still point to (pytorch issue 193402). So no two pools have the
    same stream, and a pool's graphs are only ever destroyed together.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = _take_stream(device)
        if self._stream is not None:
            weakref.finalize(self, _retire, self._graphs, self._stream).atexit = False

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Run on the pool's stream, after the current stream's work so far and before its next.

        Run a function here once before capturing it, since libraries set themselves up on first
        use in ways that cannot be captured. Make no copy to or from pinned memory here: freeing
        that memory later, in any thread, would break a capture that is under way on this stream.
        """
        current = torch.cuda.current_stream(self._device)
        stream = current if self._stream is None else self._stream
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)

    def capture(self, key: Hashable, function: Callable[[], Result]) -> Result:
        """Record the kernels that ``function`` launches, without running them.

        Returns its result, whose tensors each replay fills. The caller keeps alive every other
        tensor that the function reads. On a failure, drops all of the pool's graphs and raises
        :class:`CaptureError`.
        """
        if key in self._graphs:
            raise ValueError(f"{key} has already been captured")
        if self._stream is None:
            raise CaptureError("every CUDA stream is taken by other graphs")
        graph = torch.cuda.CUDAGraph()
        with capture_lock, self.on_stream():
            torch.cuda.empty_cache()  # cached memory cannot be freed during a capture
            try:
                result = _record(graph, self._memory, function)
            except BaseException as error:
                self._recover(graph)
                if not isinstance(error, Exception):  # such as KeyboardInterrupt
                    raise
                raise CaptureError(f"{type(error).__name__}: {error}") from error
            finally:
                _destroy_retired()
            self._graphs[key] = graph, result
        return result

    def result(self, key: Hashable) -> Any:
        """What :meth:`capture` returned for ``key``."""
        return self._graphs[key][1]

    def replay(self, key: Hashable) -> Any:
        """Launch a graph on the current stream, and return what :meth:`capture` returned."""
        with capture_lock:
            graph, result = self._graphs[key]
            graph.replay()
        return result

    def clear(self) -> None:
        """Destroy all the graphs."""
        with capture_lock:
            self._graphs.clear()
            self._memory = torch.cuda.graph_pool_handle()  # a released pool cannot be used again

    def _recover(self, graph: torch.cuda.CUDAGraph) -> None:
        """Finish what torch leaves undone when CUDA refuses to end a capture."""
        try:
            # The allocator may still be recording, which makes empty_cache() fail. No public call
            # ends that.
            torch._C._cuda_endAllocateToPool(self._device.index, self._memory)
        except RuntimeError:  # torch has ended it
            graph.reset()  # now, since a traceback may keep the graph until some later capture
        else:
            torch._C._cuda_releasePool(self._device.index, self._memory)
            _never_destroyed.append(graph)  # the pinned allocator still points to it
        # The random generator refuses to work until some capture has ended well.
        with contextlib.suppress(RuntimeError):
            scratch = torch.empty(1, device=self._device)
            _record(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), scratch.zero_)
        self.clear()


def _record(graph: torch.cuda.CUDAGraph, memory: Any, function: Callable[[], Result]) -> Result:
    # torch.cuda.graph would leave its stream current after a failure. In thread_local mode other
    # threads, such as a loader's, may go on using CUDA.
    _capturing.set()
    try:
        graph.capture_begin(pool=memory, capture_error_mode="thread_local")
        try:
            result = function()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would only say that the capture broke
                graph.capture_end()
            raise
        graph.capture_end()
        return result
    finally:
        _capturing.clear()


def _take_stream(device: torch.device) -> torch.cuda.Stream | None:
    """A stream that no other pool has. Old ones come first, as torch caches memory by stream."""
    with capture_lock:
        _destroy_retired()
        old = [stream for stream in _stream_is_taken if stream.device == device]
        new = (torch.cuda.Stream(device) for _ in range(_STREAMS_IN_TORCH))
        for stream in itertools.chain(old, new):
            if not _stream_is_taken.get(stream):
                _stream_is_taken[stream] = True
                return stream
    return None


def _retire(graphs: dict[Hashable, Any], stream: torch.cuda.Stream) -> None:
    """The garbage collector may call this in the middle of a capture, which destroying a graph
    would break. The graphs then wait for the end of it."""
    _retired.append((graphs, stream))
    if capture_lock.acquire(blocking=False):
        try:
            _destroy_retired()
        finally:
            capture_lock.release()


def _destroy_retired() -> None:
    while _retired and not _capturing.is_set():
        graphs, stream = _retired.pop()
        graphs.clear()
        _stream_is_taken[stream] = False
