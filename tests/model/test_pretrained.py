import shutil
import sys

import pytest
import torch

from ivyolo import IVYOLO, InputError, ModelConfig, Recipe, TrainConfig, train
from ivyolo.cli.demo_scenes import write_scenes
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.config import RECOMMENDED_BACKBONE
from ivyolo.model.pretrained import architecture_of, copy_pretrained, fetch_backbone

MOBILENET = RECOMMENDED_BACKBONE.partition(".")[0]
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)

pytestmark = pytest.mark.usefixtures("no_network")


def from_folder(folder):
    source = fetch_backbone(str(folder))
    model = IVYOLO(ModelConfig(["a"], backbone=architecture_of(source))).eval()
    copy_pretrained(source, model)
    return model


@torch.no_grad()
def test_both_mobilenet_branches_compute_what_timm_does(timm_folder):
    folder, original = timm_folder(MOBILENET)
    model = from_folder(folder)
    for camera, channels in (("visible", 3), ("infrared", 1)):
        image = torch.rand(1, channels, 64, 64)
        # Our stem pads with black, where timm's pads with the mean colour.
        padded = torch.nn.functional.pad(image, (2, 0, 2, 0))
        x = original.bn1(original.conv_stem((padded - MEAN) / STD))[..., 1:, 1:]
        maps = getattr(model.backbone, camera)(image)
        for stage, ours in zip(original.blocks[:4], maps, strict=True):
            x = stage(x)
            torch.testing.assert_close(ours, x, rtol=1e-3, atol=1e-4 * x.abs().max().item())


def test_the_recommended_network_is_light_and_opens_without_timm(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    model = IVYOLO(ModelConfig(list("abcde"), rotated=True, backbone=MOBILENET))
    assert sum(parameter.numel() for parameter in model.parameters()) < 3.5e6
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    assert {names[id(parameter)] for parameter in model.pretrained_parameters()} == {
        name for name in names.values() if name.startswith(("backbone.visible", "backbone.infra"))
    }
    Checkpoint(model).save(tmp_path / "a.safetensors")
    assert IVYOLO.load(tmp_path / "a.safetensors").config == model.config


@torch.no_grad()
def test_any_timm_backbone_is_stored_whole(timm_folder, tmp_path):
    folder, original = timm_folder("test_resnet")
    model = from_folder(folder)
    images = torch.rand(1, 3, 64, 96), torch.rand(1, 1, 64, 96)
    grey = (images[1] - model.backbone.infrared.mean) / model.backbone.infrared.std
    expected = original.forward_intermediates(grey, intermediates_only=True)[1]
    torch.testing.assert_close(model.backbone.infrared(images[1])[0], expected)
    assert model.backbone.infrared.mean.flatten().tolist() == list(original.pretrained_cfg["mean"])

    Checkpoint(model).save(tmp_path / "a.safetensors")
    (folder / "model.safetensors").unlink()
    loaded = IVYOLO.load(tmp_path / "a.safetensors")
    torch.testing.assert_close(loaded(*images), model(*images), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        ("hf-hub:timm/resnet18.a1_in1k", "no architecture"),
        ("local-dir:somewhere", "no architecture"),
        ("test_vit", "choose a convolutional one"),
    ],
)
def test_a_stored_name_can_only_be_a_fitting_architecture(architecture, cause):
    pytest.importorskip("timm")
    with pytest.raises(InputError, match=cause):
        IVYOLO(ModelConfig(["a"], backbone=architecture))


def test_a_backbone_that_is_not_there_is_named(tmp_path):
    pytest.importorskip("timm")
    for name in ("no_such_net", str(tmp_path), str(tmp_path / "missing")):
        with pytest.raises(InputError, match=f"backbone {name}: "):
            fetch_backbone(name)


def test_a_run_needs_the_backbones_folder_only_to_start(timm_folder, tmp_path):
    folder, original = timm_folder("test_resnet")
    scenes = write_scenes(tmp_path / "scenes", train=4, val=2, size=(64, 64))
    settings = {"batch_size": 4, "image_size": 64, "recipe": Recipe(pretrained_rate=0.0)}
    train(TrainConfig(scenes, tmp_path / "run", 1, backbone=str(folder), **settings))
    shutil.rmtree(folder)
    run = train(TrainConfig(scenes, tmp_path / "run", 2, resume=True))
    assert [row["epoch"] for row in run.history] == [1, 2]
    backbone = IVYOLO.load(run.last).backbone
    for branch in (backbone.visible, backbone.infrared):
        torch.testing.assert_close(
            branch.body.layer2[0].conv1.weight, original.layer2[0].conv1.weight
        )
