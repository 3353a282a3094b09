import functools

import numpy as np
import pytest
import torch

from ivyolo import IVYOLO, ModelConfig
from ivyolo.imaging.preparation import network_input
from ivyolo.inference.engine import Limits, Output, select
from ivyolo.ops import _cpu_conv, use_backend

EVERY_BOX = Limits(confidence=0.0, iou=1.0, max_detections=100_000)


def needs_kernel(dtype):
    if not _cpu_conv.supports(dtype):
        pytest.skip(f"this CPU has no kernel for {dtype}")


def noise(height, width, batch=1, seed=0):
    levels = np.random.default_rng(seed).integers(0, 256, (batch, height, width, 4), np.uint8)
    return torch.from_numpy(levels)


@torch.no_grad()
def lively(model):
    """With random norms and gates, so that every map matters, and none magnifies rounding."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "heads" not in name:
            parameter.add_(torch.randn_like(parameter) * 0.1)
        elif name.endswith(("box.weight", "classes.weight")):
            parameter.normal_(std=0.5)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    x = torch.rand(2, 4, 64, 64)
    model.train()(x[:, :3], x[:, 3:])
    for norm in norms:
        norm.running_var.mul_(1.5).add_(0.01)
    return model.eval()


@functools.cache
def network(rotated=True, names="abc", **settings):
    torch.manual_seed(0)
    return lively(IVYOLO(ModelConfig(list(names), rotated=rotated, **settings)))


@torch.no_grad()
def by_the_modules(model, packed, limits):
    """The oracle: the network's own forward pass in plain PyTorch, and `select`."""
    x = network_input(packed, max(packed.shape[1:3]), torch.float32)
    with use_backend("reference"):
        predictions = model(x[:, :3], x[:, 3:])
    boxes = predictions.boxes()
    scores = predictions.class_logits.sigmoid()
    return select(Output(scores, lambda rows: boxes.take_along_dim(rows[..., None], 1)), limits)


def assert_same_boxes(ours, expected, tolerance=1e-3):
    """Each row has its like in the other, whatever order nearly equal scores fall in."""
    assert torch.equal(ours.candidate_counts, expected.candidate_counts)
    for image in range(len(ours.scores)):
        tables = [
            torch.column_stack((s.boxes[image], s.scores[image].logit(), s.labels[image] * 100))[
                s.labels[image] >= 0
            ].double()
            for s in (ours, expected)
        ]
        assert len(tables[0]) == len(tables[1]) > 0
        distances = torch.cdist(*tables, p=float("inf"))
        # float32 rounding grows with a box: at 400 pixels torch's own is 5e-4 from float64.
        distances /= (tables[1][:, 2:4].amax(1) / 100).clamp(min=1)
        worst = max(distances.amin(0).max(), distances.amin(1).max())
        assert worst < tolerance, worst
