"""The captured step on the CPU, with a stand-in for CUDA graphs that has their pitfalls."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ivyolo._support.cuda_graphs import CaptureError
from ivyolo.ops import tuning
from ivyolo.training import graphed_step
from tests.training.support import NARROW, step_and_batch


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, a replay runs no Python: every number and every address is as it was."""

    def __init__(self):
        super().__init__()
        self.calls, self.written = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait"
        if op.namespace != "profiler":
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    self.remember(tensor.untyped_storage())
        result = op(*args, **kwargs or {})
        if op.namespace != "profiler" and not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def remember(self, storage):
        if storage.data_ptr() not in self.written:
            self.written[storage.data_ptr()] = storage, storage.clone()

    def undo(self):
        """A capture changes nothing."""
        for storage, before in self.written.values():
            storage.copy_(before)

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, recorded in self.calls:
            results = tree_leaves(op(*args, **kwargs))
            for old, new in zip(tree_leaves(recorded), results, strict=True):
                if old is not new:
                    old.data.copy_(new)


class Pool(dict):
    fault = None

    def __init__(self, device):
        self.on_stream = contextlib.nullcontext

    def capture(self, key, function):
        with RecordedGraph() as graph:
            result = function()
        graph.undo()
        if self.fault == "capture fails" or (self.fault == "a later one fails" and self):
            raise CaptureError(self.fault)
        if self.fault == "misses a kernel":
            graph.calls = [call for call in graph.calls if "_fused_adamw" not in str(call[0])]
        self[key] = graph, result

    def replay(self, key):
        graph, result = self[key]
        graph.replay()
        return result


def time_and_choose_the_graph(device, key, candidates, tolerance, timer):
    for candidate in candidates().values():
        candidate()
    return "graph"


@pytest.mark.parametrize("fault", [None, "capture fails", "a later one fails", "misses a kernel"])
def test_it_trains_as_eager_steps_do(tiny, fault, monkeypatch):
    reports = []
    monkeypatch.setattr(graphed_step, "GraphPool", Pool)
    monkeypatch.setattr(Pool, "fault", fault)
    monkeypatch.setattr(tuning, "choose", time_and_choose_the_graph)
    monkeypatch.setattr(tuning, "report_fallback", lambda *report: reports.append(report))
    steps = []
    for _ in range(2):
        torch.manual_seed(0)
        step, batch, canvas = step_and_batch(tiny, cameras="infrared", **NARROW)
        steps.append(step)
    eager, graphed = steps[0], graphed_step.GraphedStep(steps[1])
    mirrored = batch._replace(atlas=batch.atlas.flip(3), boxes=batch.boxes * 0.9)
    crowded = batch._replace(boxes=batch.boxes.repeat(1, 9, 1), labels=batch.labels.repeat(1, 9))
    not_finite = batch._replace(colours=batch.colours * torch.nan)

    sequence = [batch, batch, mirrored, crowded, *([] if fault else [not_finite, batch])]
    for index, own in enumerate(sequence):
        arguments = [own], canvas, 1e-4 * (index + 1), 0.9 if index else 0.8
        torch.testing.assert_close(graphed(*arguments), eager(*arguments), equal_nan=True)
    torch.testing.assert_close(steps[1].changing_tensors(), eager.changing_tensors())
    assert (graphed.replays, len(reports)) == ((False, 1) if fault else (True, 0))
