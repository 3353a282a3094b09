from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ivyolo import IVYOLO, InputError, ModelConfig, TrainConfig
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.head import Predictions
from ivyolo.ops import WeightedFusion
from ivyolo.ops.anchors import anchor_points
from ivyolo.training.config import Recipe
from ivyolo.training.initial_model import first_model
from ivyolo.training.loss import detection_loss

DATASET = SimpleNamespace(names=["car", "bus"], rotated=False)


def start_from(source, folder, longest_box=0, model=None, **settings):
    Checkpoint(source).save(folder / "start.safetensors")
    config = TrainConfig("data", "out", weights=folder / "start.safetensors", **settings)
    return first_model(config, DATASET, longest_box=longest_box, model=model).eval()


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("backbone", [None, "mobilenetv4_conv_small"])
@pytest.mark.parametrize(("camera", "other"), [("infrared", "visible"), ("visible", "infrared")])
def test_one_cameras_weights_start_a_pair(camera, other, backbone, tmp_path):
    source = IVYOLO(ModelConfig(DATASET.names, cameras=camera, backbone=backbone)).eval()
    pair = start_from(source, tmp_path, cameras="both")
    assert_same_weights(getattr(pair.backbone, camera), source.backbone.branch)
    assert_same_weights(pair.neck, source.neck)
    assert_same_weights(pair.heads, source.heads)
    grey = torch.rand(1, 1, 32, 32)
    images = {"infrared": grey, "visible": grey.expand(1, 3, 32, 32)}
    torch.testing.assert_close(
        getattr(pair.backbone, other).stem(images[other]),
        source.backbone.branch.stem(images[camera]),
    )


def test_a_pairs_branch_starts_a_one_camera_network(tmp_path):
    source = IVYOLO(ModelConfig(DATASET.names))
    single = start_from(source, tmp_path, cameras="infrared")
    assert_same_weights(single.backbone.branch, source.backbone.infrared)


def test_settings_that_contradict_the_weights_are_refused(tmp_path):
    source = IVYOLO(ModelConfig(DATASET.names, p2=False))
    assert start_from(source, tmp_path).config == source.config
    with pytest.raises(InputError, match="has p2 False, which cannot become True"):
        start_from(source, tmp_path, p2=True)


def test_built_in_weights_start_all_but_ones_own_parts(tmp_path, caplog):
    source = IVYOLO(ModelConfig(DATASET.names, bi_fusion=False))
    build = partial(IVYOLO, fusion=lambda channels: WeightedFusion(2))
    with caplog.at_level("INFO", "ivyolo"):
        own = start_from(source, tmp_path, model=build)
    assert_same_weights(own.backbone.visible, source.backbone.visible)
    assert "new weights in backbone.fusions" in caplog.text
    with pytest.raises(InputError, match=r"WeightedFusion.*model="):
        start_from(own, tmp_path)


@torch.no_grad()
def test_more_bins_leave_the_boxes_of_trained_weights_nearly_as_they_were(tmp_path):
    source = IVYOLO(ModelConfig(DATASET.names)).eval()
    wider = start_from(source, tmp_path, longest_box=1270)
    assert source.config.longest_box < 1270 < wider.config.longest_box
    images = torch.rand(1, 3, 32, 32), torch.rand(1, 1, 32, 32)
    torch.testing.assert_close(wider(*images).boxes(), source(*images).boxes(), rtol=0.01, atol=0.1)


def test_a_box_that_fills_1280_pixels_can_be_learnt():
    """The loss moves the logits of the coarsest head from their initial values to that box."""
    config = TrainConfig("data", "out", image_size=1280)
    head = first_model(config, DATASET, longest_box=1240).heads[-1]
    target = torch.tensor([[[640.0, 64, 1240, 100, 0]]])
    size = (128, 1280)
    anchors = anchor_points(size, [32], torch.device("cpu"))
    class_logits = head.classes.bias.detach().repeat(1, len(anchors), 1).requires_grad_()
    box_logits = head.box.bias.detach().repeat(1, len(anchors), 1).requires_grad_()
    predictions = Predictions(class_logits, box_logits, anchors)
    optimizer = torch.optim.Adam([class_logits, box_logits], lr=0.3)
    for _ in range(100):
        optimizer.zero_grad()
        labels = torch.zeros(1, 1, dtype=torch.int64)
        detection_loss(predictions, target, labels, size, [32], Recipe()).sum().backward()
        optimizer.step()
    best = predictions.boxes()[0, class_logits[0, :, 0].argmax()]
    torch.testing.assert_close(best, target[0, 0], rtol=0.03, atol=0)


def test_a_built_model_that_cannot_reach_the_boxes_is_refused_with_a_size_that_works():
    model = IVYOLO(ModelConfig(DATASET.names))
    config = TrainConfig("data", "out", image_size=1280)
    with pytest.raises(InputError, match=r"at most 1024, or .*bins=40"):
        first_model(config, DATASET, longest_box=1200, model=model)
    assert first_model(config, DATASET, longest_box=960, model=model) is model
