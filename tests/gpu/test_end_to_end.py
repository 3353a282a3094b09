"""Training and detecting in each precision, on each real device."""

import pytest
import torch
from torch import nn

from ivyolo import IVYOLO, ModelConfig
from ivyolo._support.devices import choose_device
from ivyolo._support.float32 import exact_float32
from ivyolo.imaging.preparation import network_input
from ivyolo.inference.engine import Limits
from ivyolo.inference.torch_engine import TorchEngine
from ivyolo.ops import Conv
from tests.inference.plan.support import (
    assert_same_boxes,
    by_the_modules,
    lively,
    network,
    noise,
)
from tests.training.support import step_and_batch

EVERY_BOX = Limits(confidence=0.0, iou=1.0, max_detections=1000)


class Gate(nn.Module):
    """A user's fusion block, with a layer and a buffer that folding does not know."""

    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Conv2d(channels, 1, 1)
        self.register_buffer("gain", torch.full((channels, 1, 1), 1.5))

    def forward(self, visible, infrared):
        return visible * self.gate(infrared).sigmoid() + infrared * self.gain


def with_own_fusion():
    return lively(IVYOLO(ModelConfig(["a"], p2=False), fusion=Gate))


def with_own_head():
    model = IVYOLO(ModelConfig(["a"], rotated=True, p2=False, cameras="infrared"))
    model.heads[0].classes = nn.Sequential(Conv(32, 8), nn.Conv2d(8, 1, 3, padding=1))
    return lively(model)


def with_timm_backbone():
    pytest.importorskip("timm")
    return lively(IVYOLO(ModelConfig(["a"], p2=False, cameras="visible", backbone="test_resnet")))


MODELS = {
    "default": network,
    "pretrained backbone": lambda: network(backbone="mobilenetv4_conv_small", cameras="visible"),
    "timm backbone": with_timm_backbone,
    "own fusion": with_own_fusion,
    "own head": with_own_head,
}


@torch.no_grad()
def error_under_autocast(model, packed):
    """How many pixels float16 moves the boxes by in torch's own hands."""
    images = network_input(packed, 64, torch.float32).split(3, dim=1)
    with torch.autocast("cpu", torch.float16):
        rounded = model(*images)
    return (rounded.boxes() - model(*images).boxes()).abs().max().item()


@pytest.mark.parametrize("kind", MODELS)
def test_the_torch_engine_finds_what_the_modules_do(kind, device):
    model, packed = MODELS[kind](), noise(37, 64, batch=2)
    device = choose_device(device)
    expected = by_the_modules(model, packed, EVERY_BOX)
    exact = TorchEngine(model, 64, device, torch.float32)
    half = TorchEngine(model, 64, device, torch.float16)
    half_tolerance = 2 * error_under_autocast(model, packed)
    for _ in range(3 if device.type == "cuda" else 1):  # eager, captured, replayed
        assert_same_boxes(exact(packed, EVERY_BOX), expected, half_tolerance / 20)  # not TF32
        assert_same_boxes(half(packed, EVERY_BOX), expected, half_tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_step_has_the_losses_of_a_float32_one(dtype, device, scenes):
    losses = {}
    for precision in (dtype, torch.float32):
        torch.manual_seed(0)
        step, batch, canvas = step_and_batch(scenes, choose_device(device), precision, p2=False)
        with exact_float32():
            losses[precision] = step([batch], canvas, 1e-3, 0.9)
    torch.testing.assert_close(losses[dtype], losses[torch.float32], rtol=0.1, atol=0)
