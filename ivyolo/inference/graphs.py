"""Keeping a GPU busy with detection: pinned staging, transfers beside the work, and CUDA graphs."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ivyolo._support.cuda_graphs import CaptureError, GraphPool, capture_lock
from ivyolo._support.float32 import exact_float32
from ivyolo.inference.engine import Limits, Selection
from ivyolo.ops import _native, tuning
from ivyolo.ops._backend import current_backend

Detect = Callable[[Tensor, Limits], Selection]

MAX_GRAPHS = 8
# Once the graphs are at their limit, other shapes run eagerly. After this many such calls the
# graphs are dropped, so that capturing stays a small share of the time.
CALLS_BEFORE_RECAPTURE = 1000
_REPLAY_TOLERANCE = 1e-3  # a replay runs the same kernels on the same input


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # graphs are never captured at this priority


class GraphRunner:
    """Runs an engine's ``detect`` on one GPU, on the stream that is current when this is made.

    A shape and its limits are captured when they come for the second time, so a stream of odd sizes
    captures nothing. ``detect`` is passed with each call and is not kept: an engine and its runner
    form no cycle, so their graphs are freed as soon as the engine is dropped.
    """

    def __init__(self, device: torch.device, network_name: str) -> None:
        self._device = device
        self._network_name = network_name
        self._stream = torch.cuda.current_stream(device)
        self._graphs = GraphPool(device)
        self._recent: deque[Hashable] = deque(maxlen=4 * MAX_GRAPHS)
        self._calls_without_room = 0

    def start(self, detect: Detect, packed: Tensor, limits: Limits) -> Callable[[], Selection]:
        """Queue a batch from the CPU. The function returned waits, and gives the result there."""
        # torch caches pinned blocks, and reuses one only after the copy from it has finished.
        staged = packed.contiguous().pin_memory()  # no copy if it is pinned already
        upload = _upload_stream(self._device)
        # The lock keeps a replay and the copies to and from its tensors together in the stream.
        with capture_lock, torch.cuda.device(self._device.index):
            with torch.cuda.stream(upload):
                images = staged.to(self._device, non_blocking=True)
            self._stream.wait_stream(upload)
            images.record_stream(self._stream)
            with torch.cuda.stream(self._stream), torch.inference_mode(False), torch.no_grad():
                on_device = self._run(functools.partial(_exactly, detect, limits), images, limits)
                result = Selection._make(x.to("cpu", non_blocking=True) for x in on_device)
                done = self._stream.record_event()

        def wait() -> Selection:
            done.synchronize()
            return result

        return wait

    def _run(
        self, detect: Callable[[Tensor], Selection], images: Tensor, limits: Limits
    ) -> Sequence[Tensor]:
        backend = current_backend()
        key = images.shape, limits, backend
        if not self._should_replay(key):
            return detect(images)
        if backend == "fused":
            return self._replay(key, detect, images)
        paths = {
            tuning.TORCH: lambda: detect(images),
            "graph": lambda: self._replay(key, detect, images),
        }
        pixels = tuning.size_class(images.shape[:3].numel())
        job = f"CUDA graph of the Detector: {self._network_name}, {pixels} pixels"
        return tuning.run_best(self._device, job, paths, _REPLAY_TOLERANCE, tuning.wall_time)

    def _should_replay(self, key: Hashable) -> bool:
        if key in self._graphs:
            return True
        # Without our CUDA kernels NMS waits for the host, which a graph cannot do.
        if current_backend() == "reference" or _native.problem("cuda", self._device.index):
            return False
        if key not in self._recent:
            self._recent.append(key)
            return False
        if len(self._graphs) >= MAX_GRAPHS:
            self._calls_without_room += 1
            if self._calls_without_room < CALLS_BEFORE_RECAPTURE:
                return False
            self._calls_without_room = 0
            self._graphs.clear()
        return True

    def _replay(
        self, key: Hashable, detect: Callable[[Tensor], Selection], images: Tensor
    ) -> Selection:
        if key not in self._graphs:
            self._capture(key, detect, images)
        source, _ = self._graphs.result(key)
        source.copy_(images)
        return self._graphs.replay(key)[1]

    def _capture(
        self, key: Hashable, detect: Callable[[Tensor], Selection], images: Tensor
    ) -> None:
        """Capture a graph, and check it on ``images``. The graph holds its own input tensor."""
        source = images.clone()
        with self._graphs.on_stream():
            expected = detect(source)
        self._graphs.capture(key, lambda: (source, detect(source)))
        _, replayed = self._graphs.replay(key)
        if fault := tuning.difference(replayed, expected, _REPLAY_TOLERANCE):
            self._graphs.clear()
            raise CaptureError(f"a replay {fault}")


def _exactly(detect: Detect, limits: Limits, images: Tensor) -> Selection:
    """``detect`` in the engine's own precision, whatever the caller has set."""
    with exact_float32(), torch.autocast(images.device.type, enabled=False):
        return detect(images, limits)
