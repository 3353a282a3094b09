"""int8: each kernel against integer arithmetic in torch, and the whole against float32."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from ivyolo import Detector, InputError, evaluate, ops
from ivyolo.data import open_dataset
from ivyolo.inference.calibration import activation_ranges, calibrate
from ivyolo.inference.plan.arena import allocate, place
from ivyolo.inference.plan.engine import PlanEngine, ReferenceEngine
from ivyolo.inference.plan.lowering import FilterStep, lower
from ivyolo.inference.plan.program import Program, WeightCache
from ivyolo.inference.plan.quantization import Levels, quantize_weight
from ivyolo.inference.plan.tracing import Traceable
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.ops import _cpu_conv
from tests.inference.plan.support import EVERY_BOX, needs_kernel, network, noise


def values_in(arena, piece):
    buffer = piece.buffer
    stored = buffer.tensor(arena, buffer.channels)[:, piece.start : piece.start + piece.channels]
    x = (stored.double() - buffer.levels.zero) * buffer.levels.scale
    return functional.interpolate(x, scale_factor=2.0) if piece.upsampled else x


def expected_values(arena, step):
    node, inputs = step.node, [values_in(arena, source) for source in step.sources]
    window = {"stride": node.stride, "padding": node.kernel_size // 2}
    weight = node.weight.double()
    if node.kind == "max_pool":
        return functional.max_pool2d(inputs[0], node.kernel_size, **window)
    if step.sources[0].buffer.dtype == torch.uint8 and not node.is_weighted_sum:
        levels, scales = quantize_weight(node.weight)
        weight = levels * scales.double()[:, None, None, None]
    if node.kind == "depthwise":
        x, groups = torch.stack(inputs, 2).flatten(1, 2), len(weight)
    else:
        x, groups = torch.cat(inputs, 1), 1
    y = functional.conv2d(x, weight, node.bias.double(), groups=groups, **window)
    y = y if node.activation == "none" else getattr(functional, node.activation)(y)
    return y + values_in(arena, step.residual) if step.residual else y


@pytest.mark.parametrize("backbone", [None, "mobilenetv4_conv_small"])
def test_every_step_rounds_its_exact_result(backbone, instruction_set, monkeypatch):
    """Rounding differences grow from layer to layer, so each step is checked on its own inputs."""
    needs_kernel(torch.uint8)
    model, packed = network(backbone=backbone), noise(64, 96)
    # Measured on a dimmer image, so that some values saturate.
    ranges = activation_ranges(model, [packed[0].numpy() // 2 + 60], 96)
    schedule = lower(Traceable(model).example, torch.uint8, ranges)
    monkeypatch.setattr(  # all buffers live at once, so that none is overwritten
        "ivyolo.inference.plan.program.place",
        lambda lifetimes, start: place(dict.fromkeys(lifetimes, (0, 0)), start),
    )
    program = Program(schedule, model.config, WeightCache())
    arena = allocate(program.arena_size)
    arena[:] = 77
    program.run(packed[0].numpy(), EVERY_BOX, arena, threads=2)
    arena = torch.from_numpy(arena)

    assert torch.equal(schedule.image.tensor(arena, 4), packed.permute(0, 3, 1, 2))
    for step in [*schedule.dense, *(sparse.step for sparse in schedule.sparse)]:
        if not isinstance(step, FilterStep):
            continue
        expected = expected_values(arena, step)
        ours = step.out.tensor(arena, expected.shape[1]).double()
        if step.out.dtype == torch.float32:
            torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
            continue
        scale, zero = step.out.levels
        silu_error = (0.011 + 0.0025 * expected.abs()) * (step.node.activation == "silu")
        error = (ours - (expected / scale + zero).clamp(0, 255)).abs()
        assert (error <= 0.501 + silu_error / scale).all(), step.node.out.name


def test_levels_hold_zero_exactly_and_cover_the_range():
    for low, high in [(-0.278, 31.0), (0.5, 2.0), (-4.0, -1.0), (0.0, 0.0)]:
        scale, zero = Levels.spanning(low, high)
        assert 0 <= zero <= 255
        assert -zero * scale <= low + scale / 2
        assert (255 - zero) * scale >= high - scale / 2


@pytest.fixture(scope="module")
def calibrated(trained, scenes):
    checkpoint = Checkpoint.load(trained.best)
    ranges = calibrate(checkpoint.model, open_dataset(scenes, "train"), checkpoint.image_size)
    return replace(checkpoint, activation_ranges=ranges)


def test_int8_and_its_reference_score_like_float32(calibrated, scenes):
    needs_kernel(torch.uint8)
    ours = Detector(calibrated, precision="int8")
    with ops.use_backend("reference"):
        reference = Detector(calibrated, precision="int8")
    assert (type(ours.engine), type(reference.engine)) == (PlanEngine, ReferenceEngine)
    expected = evaluate(Detector(calibrated, device="cpu", precision="float32"), scenes)["mAP50"]
    assert expected > 30
    for detector in (ours, reference):  # one object is worth two points in so small a split
        assert evaluate(detector, scenes)["mAP50"] == pytest.approx(expected, abs=3)


def test_weights_with_no_ranges_are_refused(calibrated):
    with pytest.raises(InputError, match="ivyolo calibrate"):
        Detector(replace(calibrated, activation_ranges={}), precision="int8")


def test_a_cpu_with_no_vnni_says_so_and_uses_floating_point(calibrated, monkeypatch, caplog):
    monkeypatch.setattr(_cpu_conv, "supports", lambda dtype: False)
    with caplog.at_level(logging.WARNING):
        detector = Detector(calibrated, precision="int8")
    assert "no VNNI" in caplog.text
    assert detector.engine.dtype.is_floating_point


def test_ranges_are_the_extremes_of_the_modules_outputs():
    model, images = network(), noise(64, 64, batch=2)
    x = images.permute(0, 3, 1, 2) / 255
    expected = [value.item() for value in model.backbone.visible.stem(x[:, :3]).aminmax()]
    ranges = activation_ranges(model, np.asarray(images), 64)
    assert ranges["backbone.visible.stem.conv"] == pytest.approx(expected, rel=1e-4)
