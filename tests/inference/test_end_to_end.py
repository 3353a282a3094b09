"""Tracing is slow, so a tiny network is exported. The trained one runs as a torch module."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from ivyolo import IVYOLO, Detections, Detector, InputError, ModelConfig
from ivyolo.cli import app
from ivyolo.inference import end_to_end, export
from ivyolo.inference.engine import Limits, Selection
from ivyolo.inference.weights_info import WeightsInfo
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import Homography, ThermalLevels
from tests.inference.support import Tiny, assert_same, in_onnxruntime, in_openvino, with_settings

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.usefixtures("without_debug_logs")
runtimes = pytest.mark.parametrize("runtime", [in_onnxruntime, in_openvino])
# From a 222 x 188 visible image, which holds the scene at twice its size, to the infrared one.
HOMOGRAPHY = Homography([0.5, 0, -15, 0, 0.5, -5, 1e-5, 0, 1], (222, 188), (96, 64))


def enlarged(image, factor):
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC)


def unregistered(sample):
    """A pair for HOMOGRAPHY, with a raw black-hot infrared image."""
    visible = np.pad(enlarged(sample.visible, 2), ((10, 50), (30, 0), (0, 0)))
    return {"visible": visible, "infrared": 6000 - 10 * sample.infrared.astype(np.uint16)}


def module_for(checkpoint):
    network = export.DecodedNetwork(checkpoint.model)
    return end_to_end.EndToEnd(network, WeightsInfo.of(checkpoint), Limits(0.25, 0.5, 300))


def run_in_torch(module, inputs):
    with torch.no_grad():
        return module(**{camera: torch.from_numpy(image) for camera, image in inputs.items()})


def assert_close_to(outputs, expected, pixels):
    """Resizing rounds a little differently, so objects are compared in the order of their x."""
    actual = Detections(*map(torch.as_tensor, outputs), expected.names)
    assert actual.scores.tolist() == sorted(actual.scores.tolist(), reverse=True)
    by_x = [detections[detections.boxes[:, 0].argsort()] for detections in (actual, expected)]
    assert_same(*by_x, atol=pixels)


@pytest.fixture(scope="module")
def tiny():
    torch.manual_seed(0)
    model = Tiny(ModelConfig(["a", "b"], rotated=True, p2=False))
    for head in model.heads:
        torch.nn.init.constant_(head.classes.bias, -1.5)  # a black image scores under 0.25
        torch.nn.init.constant_(head.box.bias[-1:], 2)  # an angle outside the stated range
    return Checkpoint(model.eval(), 96)


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("end_to_end") / "detector.onnx"
    with mock.patch.object(Checkpoint, "load", return_value=tiny):
        command = ["export", "tiny.safetensors", "--end-to-end", "--out", str(path)]
        CliRunner().invoke(app, command, catch_exceptions=False)
    return path


def at_three_sizes(sample):
    """As the network takes them, to be padded, and to be shrunk."""
    pair = {"visible": sample.visible, "infrared": sample.infrared}
    padded = {camera: image[:50].copy() for camera, image in pair.items()}
    return pair, padded, {camera: enlarged(image, 3.5) for camera, image in pair.items()}


def test_it_finds_what_the_detector_finds(checkpoint, detector, sample):
    for inputs, pixels in zip(at_three_sizes(sample), (0.01, 0.01, 0.3), strict=True):
        assert_close_to(run_in_torch(module_for(checkpoint), inputs), detector(**inputs), pixels)


@runtimes
def test_runtimes_give_the_same_at_any_size(runtime, exported, tiny, sample):
    run = runtime(exported)
    unequal = {"visible": enlarged(sample.visible, 2), "infrared": sample.infrared[::2, ::2].copy()}
    for inputs in (*at_three_sizes(sample), unequal):
        expected = Detections(*run_in_torch(module_for(tiny), inputs), tiny.model.config.names)
        assert_close_to(run(inputs), expected, pixels=0.01)

    black = {"visible": np.zeros((200, 300, 3), np.uint8), "infrared": np.zeros((2, 3), np.uint8)}
    assert [output.shape for output in run(black)] == [(0, 5), (0,), (0,)]
    with pytest.raises(Exception, match="differ_in_aspect"):
        run({"visible": sample.visible, "infrared": sample.infrared[:50]})


def test_the_file_is_standard_and_is_not_for_the_detector(exported):
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert b"site-packages" not in exported.read_bytes()
    assert str(Path(export.__file__).parent).encode() not in exported.read_bytes()
    with pytest.raises(InputError, match="an end-to-end file"):
        Detector.load(exported)


def test_the_manuals_example_runs_without_torch(exported, tiny, sample):
    page = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
    [example] = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    Image.fromarray(sample.visible).save(exported.with_name("visible.png"))
    Image.fromarray(sample.infrared).save(exported.with_name("infrared.png"))
    blocked = "import sys; sys.modules['torch'] = sys.modules['ivyolo'] = None\n"
    printed = subprocess.check_output(
        [sys.executable, "-c", blocked + example], cwd=exported.parent, text=True
    )
    detector = Detector(tiny, precision="float32")
    expected = [detection.name for detection in detector(sample.visible, sample.infrared)]
    assert [line.split()[0] for line in printed.splitlines()] == expected != []


@pytest.mark.parametrize("size", [(96, 64), (31, 17), (200, 130)])
def test_resizing_is_torchs_with_antialiasing(size):
    image = torch.randint(256, (70, 101, 3), dtype=torch.uint8)
    expected = torch.nn.functional.interpolate(
        image.permute(2, 0, 1)[None].float(), size[::-1], mode="bilinear", antialias=True
    )
    torch.testing.assert_close(end_to_end._resize(image, size), expected[0], atol=0.01, rtol=0)


def test_a_homography_and_raw_black_hot_input(checkpoint, sample):
    stored = with_settings(checkpoint, homography=HOMOGRAPHY, thermal=ThermalLevels(black_hot=True))
    inputs = unregistered(sample)
    expected = Detector(stored, precision="float32")(**inputs)
    assert_close_to(run_in_torch(module_for(stored), inputs), expected, pixels=0.5)
    with pytest.raises(InputError, match="needs the image sizes"):
        module_for(with_settings(checkpoint, homography=Homography(np.eye(3))))


def test_upright_boxes_and_one_camera(checkpoint, sample):
    config = replace(checkpoint.model.config, rotated=False, p2=False, cameras="visible")
    untrained = replace(checkpoint, model=IVYOLO(config).eval())
    with torch.no_grad():  # one class at the coarsest level, where boxes reach past the image
        untrained.model.heads[-1].classes.bias[0] = 5
    visible = sample.visible[:50].copy()
    expected = Detector(untrained, precision="float32")(visible)
    boxes, _, _ = run_in_torch(module_for(untrained), {"visible": visible})
    assert expected.xyxy[:, 3].max() == 50
    assert torch.cdist(boxes, expected.boxes).amin(1).max() < 0.1


class MeanLevels(torch.nn.Module):
    """Stands in for the network: four boxes, scored by the mean of each prepared channel."""

    def forward(self, visible, infrared):
        boxes = [[20, 20, 9, 5, 0.3], [50, 30, 4, 9, 0], [70, 40, 9, 3, 2], [9, 50, 8, 4, 0]]
        means = torch.cat((visible, infrared), 1).mean((2, 3))[..., None]
        return torch.tensor([boxes]) + means, means


def test_runtimes_take_the_warp_and_the_thermal_levels(checkpoint, sample, tmp_path, monkeypatch):
    def keep_four(output, limits):
        anchors = torch.arange(4)[None]
        return Selection(output.decode(anchors), output.scores[:, :4, 0], anchors, anchors[:, 0])

    monkeypatch.setattr(end_to_end, "select", keep_four)
    stored = with_settings(checkpoint, homography=HOMOGRAPHY)
    module = module_for(stored)
    module.network = MeanLevels()
    onnx.save(export._trace_end_to_end(module, torch.uint16), tmp_path / "steps.onnx")
    inputs = unregistered(sample)
    expected = run_in_torch(module, inputs)
    with pytest.raises(Exception, match="invalid dimensions"):
        in_onnxruntime(tmp_path / "steps.onnx")(inputs | {"visible": sample.visible})
    for runtime in (in_onnxruntime, in_openvino):
        outputs = runtime(tmp_path / "steps.onnx")(inputs)
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3)
