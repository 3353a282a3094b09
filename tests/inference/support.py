import importlib.util
from dataclasses import replace

import pytest
import torch
from torch import nn

from ivyolo import IVYOLO, ops
from ivyolo.model.input_settings import InputSettings


class Tiny(IVYOLO):
    """A network of one's own that exports quickly. Its scores rise with the brightness."""

    def __init__(self, config):
        super().__init__(config)
        channels = 4 if config.cameras == "both" else 1
        self.backbone = nn.ModuleList(
            nn.Conv2d(n, 4, 3, 2, 1, bias=False) for n in (channels, 4, 4, 4, 4)
        )
        self.neck = nn.Identity()
        for head in self.heads:
            head.class_features = nn.Conv2d(4, 32, 1, bias=False)
            head.box_features = nn.Conv2d(4, 32, 1)
            for layer in (*self.backbone, head.class_features, head.classes):
                nn.init.uniform_(layer.weight, 0, 3 / layer.weight[0].numel())

    def features(self, visible, infrared):
        maps = [torch.cat((visible, infrared), 1) if self.config.cameras == "both" else infrared]
        for convolution in self.backbone:
            maps.append(nn.functional.silu(convolution(maps[-1])))
        return maps[-len(self.heads) :]


def assert_finds(detections, boxes):
    """Most of the labelled ``boxes`` have a detection."""
    assert (ops.box_iou_rotated(boxes, detections.boxes).amax(1) > 0.5).float().mean() >= 0.7


def assert_same(actual, expected, atol=1e-2):
    assert len(expected) > 0
    assert actual.labels.tolist() == expected.labels.tolist()
    torch.testing.assert_close(actual.scores, expected.scores, atol=atol, rtol=0)
    torch.testing.assert_close(actual.boxes, expected.boxes, atol=atol, rtol=0)


def with_settings(checkpoint, **settings):
    return replace(checkpoint, input_settings=InputSettings(**settings))


def in_onnxruntime(path):
    """A function from a dictionary of inputs to the file's outputs."""
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return lambda inputs: session.run(None, inputs)


def in_openvino(path):
    """As ``in_onnxruntime``."""
    if importlib.util.find_spec("openvino_telemetry"):
        pytest.skip("OpenVINO would report its use: pip uninstall openvino-telemetry")
    openvino = pytest.importorskip("openvino")
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: compiled(inputs).to_tuple()
