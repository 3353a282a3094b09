"""The CPU plan against the network's own modules."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

from ivyolo import IVYOLO, Detector, ModelConfig, ops
from ivyolo.inference.engine import Limits
from ivyolo.inference.plan import threads, tracing
from ivyolo.inference.plan.engine import PlanEngine
from ivyolo.inference.plan.graph import Layer
from ivyolo.inference.plan.tracing import Traceable
from ivyolo.inference.torch_engine import TorchEngine
from ivyolo.ops import _native
from tests.inference.plan.support import (
    EVERY_BOX,
    assert_same_boxes,
    by_the_modules,
    lively,
    needs_kernel,
    network,
    noise,
)


@pytest.fixture(autouse=True)
def _has_a_plan():
    needs_kernel(torch.float32)


def engine_for(model, size):
    engine = Detector(model, size, "cpu", "float32").engine
    assert isinstance(engine, PlanEngine)
    return engine


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rotated": False, "names": "abcdefghijklmnopqrs"},  # more classes than one group
        {"scale": "s", "bi_fusion": False, "shuffle_spp": False, "p2": False},
        {"cameras": "infrared", "bins": 20},
        {"backbone": "mobilenetv4_conv_small"},
    ],
)
def test_every_box_is_that_of_the_modules(settings, instruction_set):
    model, packed = network(**settings), noise(37, 70, batch=2)  # both sides are padded
    engine = engine_for(model, 70)
    limits = EVERY_BOX if len(model.config.names) < 5 else Limits(0.0, 1.0, 300)
    assert_same_boxes(engine(packed, limits), by_the_modules(model, packed, limits))
    assert len(engine._program(64, 96)._segments) == 1  # one native call


@pytest.mark.parametrize(
    ("share", "iou", "max_detections", "class_agnostic"),
    [(0.002, 0.5, 300, False), (0.1, 0.3, 7, True), (0.9, 0.5, 300, False)],
)
def test_boxes_round_few_candidates_are_right(share, iou, max_detections, class_agnostic):
    """The box branches run near the candidates alone, in an arena that held other values."""
    model, packed = network(), noise(128, 160)
    engine = engine_for(model, 160)
    scores = by_the_modules(model, packed, EVERY_BOX).scores[0]
    rank = int(share * len(scores))
    limits = Limits(scores[rank : rank + 2].mean().item(), iou, max_detections, class_agnostic)
    engine(noise(96, 160, seed=1), limits)
    engine(packed, Limits(1.0, 0.5, 300))
    engine._idle_arenas[0][:] = 255  # NaN
    assert_same_boxes(engine(packed, limits), by_the_modules(model, packed, limits))


def test_a_confidence_for_each_class():
    model, packed = network(), noise(64, 64)
    limits = Limits((math.inf, 0.0, 0.001), 0.5, 300)
    ours = engine_for(model, 64)(packed, limits)
    assert 0 not in ours.labels
    assert_same_boxes(ours, by_the_modules(model, packed, limits))


def test_nothing_above_the_confidence():
    ours = engine_for(network(), 64)(noise(64, 64), Limits(1.0, 0.5, 300))
    assert ours.boxes.shape == (1, 0, 5)
    assert ours.candidate_counts.tolist() == [0]


def test_threads_change_no_bit():
    model, packed = network(), noise(96, 128)
    engine = engine_for(model, 128)
    program = engine._program(96, 128)
    expected = engine(packed, EVERY_BOX)
    for count in (1, 3, 7):
        result = program.run(packed[0].numpy(), EVERY_BOX, engine._idle_arenas[0], count)
        assert torch.equal(torch.from_numpy(result.boxes), expected.boxes[0])
    with ThreadPoolExecutor(3) as pool:
        for ours in pool.map(lambda _: engine(packed, EVERY_BOX), range(6)):
            assert all(map(torch.equal, ours, expected))


class Gated(nn.Module):
    """The gate is unknown to the plan, and its widths are no whole groups."""

    def __init__(self, channels):
        super().__init__()
        self.reduce = ops.Conv(2 * channels, 21)
        self.gate = nn.Sequential(nn.Conv2d(21, 21, 3, padding=2, dilation=2), nn.Hardswish(True))
        self.spread = nn.Conv2d(7, 7, 5, padding=2, groups=7)
        self.restore = ops.Conv(28, channels, 3)

    def forward(self, visible, infrared):
        x = self.gate(self.reduce(torch.cat((visible, infrared), 1)))
        _, middle, _ = x.chunk(3, dim=1)
        mixed = functional.max_pool2d(x, 3, 1, 1) * 0.5 - 1
        y = self.restore(torch.cat((mixed, self.spread(middle).relu()), 1))
        y += visible
        return y


def test_unknown_layers_run_in_torch():
    model, packed = lively(IVYOLO(ModelConfig(["a"]), fusion=Gated)), noise(64, 96)
    layers = [type(n.module) for n in Traceable(model).example.nodes if isinstance(n, Layer)]
    assert layers == [nn.Conv2d, nn.Hardswish] * 4 + [ops.ShuffleAttention]
    ours = engine_for(model, 96)(packed, EVERY_BOX)
    assert_same_boxes(ours, by_the_modules(model, packed, EVERY_BOX))


@pytest.mark.parametrize("settings", [{}, {"backbone": "mobilenetv4_conv_small"}])
def test_a_built_in_network_is_traced_once_for_all_shapes(settings, monkeypatch):
    model = network(**settings)
    engine = engine_for(model, 128)
    monkeypatch.delattr(tracing, "_trace")
    for packed in (noise(32, 128), noise(128, 96)):
        assert_same_boxes(engine(packed, EVERY_BOX), by_the_modules(model, packed, EVERY_BOX))


class AsksForTheSize(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, visible, infrared):
        return visible + infrared * (visible.shape[2] / visible.shape[3])


@pytest.mark.parametrize("through", ["a module", "a hook"])
def test_code_that_asks_for_the_size_is_followed_at_each(through):
    model = lively(
        IVYOLO(ModelConfig(["a"]), fusion=AsksForTheSize if "module" in through else None)
    )
    if "hook" in through:
        model.neck.pool.register_forward_hook(lambda _, __, x: x * (x.shape[2] / x.shape[3]))
    engine = engine_for(model, 96)
    for packed in (noise(32, 96), noise(96, 64)):
        assert_same_boxes(engine(packed, EVERY_BOX), by_the_modules(model, packed, EVERY_BOX))


class ChangesAView(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, visible, infrared):
        total = visible + infrared
        total.chunk(2, dim=1)[0].mul_(-3)
        return total


def test_a_network_that_a_trace_would_misread_runs_in_torch(caplog):
    model = lively(IVYOLO(ModelConfig(["a"]), fusion=ChangesAView))
    with caplog.at_level(logging.INFO):
        assert isinstance(Detector(model, 64, "cpu", "float32").engine, TorchEngine)
    assert "layer by layer" in caplog.text


def test_a_cpu_with_no_tuned_kernel_uses_torch(instruction_set):
    _native.load("cpu").limit_isa(0)
    assert isinstance(Detector(network(), 64, "cpu", "float32").engine, TorchEngine)


def test_bfloat16_is_as_close_as_torchs_own():
    needs_kernel(torch.bfloat16)
    model, packed = network(), noise(64, 96)
    expected = by_the_modules(model, packed, EVERY_BOX).scores.logit()

    def error(engine):
        return (engine(packed, EVERY_BOX).scores.logit() - expected).abs().mean()

    with ops.use_backend("reference"):
        theirs = error(TorchEngine(model, 96, torch.device("cpu"), torch.bfloat16))
    assert error(Detector(model, 96, "cpu", "bfloat16").engine) < 1.5 * theirs


def test_interrupted_threads_are_given_up_for_a_while(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(threads.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    budget = threads.ThreadBudget()
    for interrupted in (1, 1, 0, 1, 1):
        budget.report(4, interrupted)
    assert budget.available() == 4
    budget.report(4, 1)
    assert budget.available() == 3
    now[0] += 1
    assert budget.available() == 4
    with budget.take() as first, budget.take() as second:
        assert (first, second) == (4, 2)
