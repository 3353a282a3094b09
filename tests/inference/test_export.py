import json

import numpy as np
import pytest
import torch

from ivyolo import IVYOLO, Detector, InputError, ModelConfig, evaluate
from ivyolo.inference.export import export_onnx
from ivyolo.model.checkpoint import Checkpoint

onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "net.onnx"
    export_onnx(trained.last, path)
    return path


def assert_runs_like(path, model, shapes):
    session = onnxruntime.InferenceSession(path)
    for batch, height, width in shapes:
        images = [torch.rand(batch, channels, height, width) for channels in (3, 1)]
        boxes, scores = session.run(
            ["boxes", "scores"], {"visible": images[0].numpy(), "infrared": images[1].numpy()}
        )
        with torch.no_grad():
            expected = model(*images)
        np.testing.assert_allclose(boxes, expected.boxes(), atol=0.02, rtol=1e-3)
        np.testing.assert_allclose(scores, expected.class_logits.sigmoid(), atol=1e-3)


def test_the_file_is_standard_and_takes_any_batch_and_size(exported, trained):
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (metadata["names"], metadata["image_size"]) == (["car", "truck", "person"], 96)
    assert b"site-packages" not in exported.read_bytes()
    assert_runs_like(exported, Checkpoint.load(trained.last).model, [(1, 32, 32), (3, 160, 64)])


def test_it_scores_as_the_checkpoint_does(exported, trained, scenes):
    expected = evaluate(Detector.load(trained.last, precision="float32"), scenes)
    assert evaluate(exported, scenes)["mAP50"] == pytest.approx(expected["mAP50"], abs=0.1)


def test_an_upright_one_camera_model_keeps_both_inputs(tmp_path):
    model = IVYOLO(ModelConfig(["a"], p2=False, cameras="infrared")).eval()
    Checkpoint(model).save(tmp_path / "a.safetensors")
    export_onnx(tmp_path / "a.safetensors", tmp_path / "a.onnx")
    assert_runs_like(tmp_path / "a.onnx", model, [(1, 64, 96)])


def test_mistakes(exported, trained, tmp_path):
    with pytest.raises(InputError, match="already in use"):
        export_onnx(trained.last, exported)
    (tmp_path / "x.onnx").write_text("no network")
    with pytest.raises(InputError, match=r"x\.onnx: not an ONNX file"):
        Detector.load(tmp_path / "x.onnx")
