"""The Detector's graphs and its overlap of batches, on simulated CUDA."""

import gc
import weakref

import pytest
import torch

from ivyolo import ops
from ivyolo.inference import graphs
from ivyolo.inference.engine import Limits, Selection
from ivyolo.inference.graphs import GraphRunner
from ivyolo.inference.torch_engine import TorchEngine
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.ops import _backend, tuning
from tests.gpu.simulated_cuda import DEVICE

LIMITS = Limits(0.25, 0.5, 10)


@pytest.fixture(autouse=True)
def _graphs_are_faster(monkeypatch):
    times = iter(range(1000, 0, -1))
    monkeypatch.setattr(tuning, "_median_time", lambda candidate, timer: next(times))


def scaled_sum(images, limits):
    return Selection(*[images.float().sum() * limits.confidence] * 4)


def call(runner, value, width=1, limits=LIMITS, detect=scaled_sum):
    images = torch.full((1, 1, width, 4), value, dtype=torch.uint8)
    return runner.start(detect, images, limits)().scores.item()


def test_a_shape_and_its_limits_are_captured_when_they_come_again(cuda):
    runner = GraphRunner(DEVICE, "toy")
    assert (call(runner, 1), len(cuda.captures)) == (1, 0)
    assert (call(runner, 2), len(cuda.captures)) == (2, 1)
    replays = cuda.replays
    assert (call(runner, 3), len(cuda.captures), cuda.replays) == (3, 1, replays + 1)
    stricter = LIMITS._replace(confidence=0.5)
    assert [call(runner, value, limits=stricter) for value in (1, 2, 3)] == [2, 4, 6]
    assert len(cuda.captures) == 2
    with ops.use_backend("reference"):
        assert [call(runner, value) for value in (1, 2, 3)] == [1, 2, 3]
    assert len(cuda.captures) == 2


def test_many_shapes_do_not_capture_over_and_over(cuda, monkeypatch):
    monkeypatch.setattr(graphs, "CALLS_BEFORE_RECAPTURE", 10)
    runner = GraphRunner(DEVICE, "toy")
    widths = range(1, graphs.MAX_GRAPHS + 3)
    for _ in range(5):
        assert [call(runner, 1, width) for width in widths] == list(widths)
    assert (len(cuda.captures), cuda.destroyed) == (graphs.MAX_GRAPHS, 0)
    for _ in range(3):
        assert call(runner, 1, widths[-1]) == widths[-1]
    assert (len(cuda.captures), cuda.destroyed) == (graphs.MAX_GRAPHS + 1, graphs.MAX_GRAPHS)


def waits_for_the_host(images, limits):
    images.sum().item()
    return scaled_sum(images, limits)


def differs_when_captured(images, limits):
    return scaled_sum(images + torch.cuda.is_current_stream_capturing(), limits)


@pytest.mark.parametrize("has_won_before", [False, True])
@pytest.mark.parametrize(
    ("detect", "cause"), [(waits_for_the_host, "not permitted"), (differs_when_captured, "differs")]
)
def test_a_failed_capture_falls_back_with_one_message(cuda, detect, cause, has_won_before):
    if has_won_before:
        earlier = GraphRunner(DEVICE, "toy")
        assert [call(earlier, 1), call(earlier, 2)] == [1, 2]
    runner = GraphRunner(DEVICE, "toy")
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert [call(runner, value, detect=detect) for value in range(5)] == list(range(5))
    assert len(caught) == 1


def test_an_engine_overlaps_batches_and_is_freed_without_the_collector(cuda, monkeypatch):
    model = IVYOLO(ModelConfig(["a", "b"], rotated=True, cameras="infrared", p2=False))
    for head in model.heads:
        head.classes.bias.data.normal_()
    engine = TorchEngine(model, 32, DEVICE, torch.float32)
    # Takes the steps that a GPU takes, which never read a value on the host.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(_backend, "_has_kernel", lambda *arguments: True)
    batches = torch.randint(256, (4, 2, 40, 30, 4), dtype=torch.uint8)
    expected = [engine(batch, LIMITS) for batch in batches]
    engine._runner = GraphRunner(DEVICE, "small")
    read = []

    def reading():
        for batch in batches:
            read.append(batch)
            yield engine.stack(list(batch.numpy()))

    results = []
    for index, result in enumerate(engine.map(reading(), LIMITS)):
        assert len(read) == min(index + 2, len(batches))
        results.append(result)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert len(cuda.captures) == 1

    alive = weakref.ref(engine)
    gc.disable()
    try:
        engine = None
        assert (alive(), cuda.destroyed) == (None, 1)
    finally:
        gc.enable()
