import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from ivyolo import Detector, InputError, ModelConfig, evaluate
from ivyolo.inference.calibration import activation_ranges
from ivyolo.inference.export import export_onnx
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import Homography, ThermalLevels
from tests.inference.support import Tiny, assert_same, in_onnxruntime, in_openvino, with_settings

onnx = pytest.importorskip("onnx")


pytestmark = pytest.mark.usefixtures("without_debug_logs")
HOMOGRAPHY = Homography(np.eye(3), (96, 64), (96, 64))


@pytest.fixture(scope="module")
def stored(checkpoint):
    levels = ThermalLevels(range=(1000, 3550))
    with_size = replace(checkpoint, source_size=(192, 128))
    return with_settings(with_size, thermal=levels, homography=HOMOGRAPHY)


@pytest.fixture(scope="module")
def exported(stored, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "net.onnx"
    export_onnx(stored, path)
    return path


def assert_runs_like(run, model, shapes):
    for batch, height, width in shapes:
        images = [torch.rand(batch, channels, height, width) for channels in (3, 1)]
        boxes, scores = run({"visible": images[0].numpy(), "infrared": images[1].numpy()})
        with torch.no_grad():
            expected = model(*images)
        np.testing.assert_allclose(boxes, expected.boxes(), atol=0.02, rtol=1e-3)
        np.testing.assert_allclose(scores, expected.class_logits.sigmoid(), atol=1e-3)


def test_the_file_is_standard_and_takes_any_batch_and_size(exported, checkpoint):
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (metadata["names"], metadata["image_size"]) == (["car", "truck", "person"], 96)
    assert b"site-packages" not in exported.read_bytes()
    assert_runs_like(in_onnxruntime(exported), checkpoint.model, [(1, 32, 32), (3, 160, 64)])


def test_it_scores_as_the_checkpoint_does(exported, trained, scenes):
    expected = evaluate(Detector.load(trained.last, precision="float32"), scenes)
    assert evaluate(exported, scenes)["mAP50"] == pytest.approx(expected["mAP50"], abs=0.1)


def test_openvino_runs_it(exported, checkpoint):
    assert_runs_like(in_openvino(exported), checkpoint.model, [(2, 64, 96)])


def test_it_carries_the_stored_settings_and_pickles(exported, stored, detector, sample):
    loaded = pickle.loads(pickle.dumps(Detector.load(exported)))
    assert (loaded.input_settings, loaded.tile_size) == (stored.input_settings, 192)
    assert loaded.trained_on == stored.trained_on
    raw = 1000 + 10 * sample.infrared.astype(np.uint16)
    assert_same(loaded(sample.visible, raw), detector(sample.visible, sample.infrared))


def test_damage_is_refused(exported, tmp_path):
    content = exported.read_bytes()
    weights = max(onnx.load(exported).graph.initializer, key=lambda t: len(t.raw_data)).raw_data
    (tmp_path / "zeroed.onnx").write_bytes(content.replace(weights[:400], bytes(400)))
    with pytest.raises(InputError, match=r"zeroed\.onnx: a damaged file.*checksum"):
        Detector.load(tmp_path / "zeroed.onnx")


def test_a_file_with_the_first_releases_metadata_opens(exported, detector, sample, tmp_path):
    model = onnx.load(exported)
    old_keys = "names", "rotated", "image_size", "boxes", "preparation"
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key in old_keys}
    onnx.helper.set_model_props(model, metadata | {"added by": "another tool"})
    onnx.save(model, tmp_path / "old.onnx")
    pair = sample.visible, sample.infrared
    assert_same(Detector.load(tmp_path / "old.onnx")(*pair), detector(*pair))

    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = b"\xff" * len(weights.raw_data)
    onnx.save(model, tmp_path / "nan.onnx")
    with pytest.raises(InputError, match="gives NaN"):
        Detector.load(tmp_path / "nan.onnx")


@pytest.fixture
def tiny():
    return Checkpoint(Tiny(ModelConfig(["a"], p2=False, cameras="infrared")).eval())


def test_a_one_camera_network_of_ones_own_keeps_both_inputs(tiny, tmp_path):
    tiny.save(tmp_path / "a.safetensors")
    export_onnx(tmp_path / "a.safetensors", tmp_path / "a.onnx", model=Tiny)
    assert_runs_like(in_onnxruntime(tmp_path / "a.onnx"), tiny.model, [(1, 64, 96)])
    assert Detector.load(tmp_path / "a.onnx").cameras == "infrared"


@pytest.mark.parametrize("symmetric", [False, True])
def test_int8_is_standard_and_close_to_float32(tiny, symmetric, tmp_path):
    path = tmp_path / "int8.onnx"
    with pytest.raises(InputError, match="ivyolo calibrate"):
        export_onnx(tiny, path, precision="int8")
    packed = np.random.default_rng(0).integers(256, size=(64, 96, 4), dtype=np.uint8)
    calibrated = replace(tiny, activation_ranges=activation_ranges(tiny.model, [packed], 96))
    export_onnx(calibrated, path, precision="int8", symmetric=symmetric)

    graph = onnx.load(path).graph
    made_by = {output: node.op_type for node in graph.node for output in node.output}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert {made_by[name] for node in convolutions for name in node.input[:2]} == {
        "DequantizeLinear"
    }
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert all(zero.dtype == np.int8 and zero == 0 for zero in zeros) == symmetric

    images = torch.from_numpy(packed).permute(2, 0, 1)[None].contiguous() / 255
    with torch.no_grad():
        expected = tiny.model(images[:, :3], images[:, 3:]).boxes().numpy()
    for runtime in (in_onnxruntime, in_openvino):
        boxes, _ = runtime(path)(
            {"visible": images[:, :3].numpy(), "infrared": images[:, 3:].numpy()}
        )
        assert not np.array_equal(boxes, expected)
        np.testing.assert_allclose(boxes, expected, rtol=0.02)


def test_mistakes(exported, trained, tmp_path):
    with pytest.raises(InputError, match="already in use"):
        export_onnx(trained.last, exported)
    (tmp_path / "x.onnx").write_text("no network")
    with pytest.raises(InputError, match=r"x\.onnx: not an ONNX file"):
        Detector.load(tmp_path / "x.onnx")
    with pytest.raises(InputError, match="for an end-to-end file"):
        export_onnx(trained.last, tmp_path / "y.onnx", confidence=0.5)
