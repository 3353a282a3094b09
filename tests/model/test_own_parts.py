from functools import partial

import pytest
import torch
from torch import nn

from ivyolo import IVYOLO, InputError, ModelConfig
from ivyolo.model.checkpoint import Checkpoint

CONFIG = ModelConfig(["a", "b"], bi_fusion=False)


class Maximum(nn.Module):
    """Has no parameters, so nothing in the weights tells it from the built-in sum."""

    def __init__(self, channels):
        super().__init__()

    def forward(self, visible, infrared):
        return torch.maximum(visible, infrared)


class Patches(nn.Module):
    widths = (16, 16, 32, 32)

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.levels = nn.ModuleList(
            nn.Conv2d(4, width, stride, stride)
            for width, stride in zip(self.widths, (4, 8, 16, 32), strict=True)
        )

    def forward(self, visible, infrared):
        return [level(torch.cat((visible, infrared), 1)) for level in self.levels]


class Inverted(IVYOLO):
    def features(self, visible, infrared):
        return super().features(visible, 1 - infrared)


def dilated(config):
    model = IVYOLO(config)
    model.backbone.visible.stem.conv = nn.Conv2d(3, 16, 3, 2, 2, dilation=2, bias=False)
    return model


@pytest.mark.parametrize(
    ("build", "part"),
    [
        (partial(IVYOLO, fusion=Maximum), "Maximum"),
        (lambda config: IVYOLO(config, backbone=Patches()), "Patches"),
        (Inverted, "Inverted"),
        (dilated, "Conv2d"),
    ],
)
@torch.no_grad()
def test_own_parts_are_reopened_only_with_their_code(build, part, tmp_path):
    model = build(CONFIG).eval()
    path = tmp_path / "own.safetensors"
    Checkpoint(model).save(path)
    with pytest.raises(InputError, match=rf"own\.safetensors: .*\({part}\).*model="):
        IVYOLO.load(path)
    images = torch.rand(1, 3, 32, 32), torch.rand(1, 1, 32, 32)
    loaded = Inverted.load(path) if build is Inverted else IVYOLO.load(path, build)
    torch.testing.assert_close(loaded(*images), model(*images), rtol=0, atol=0)


def test_an_instance_is_filled_in_place_if_it_fits(tmp_path):
    model = IVYOLO(CONFIG, fusion=Maximum)
    path = tmp_path / "own.safetensors"
    Checkpoint(model).save(path)
    empty = IVYOLO(CONFIG, fusion=Maximum)
    assert IVYOLO.load(path, empty) is empty
    torch.testing.assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)

    class Skipped(IVYOLO):
        def forward(self, visible, infrared):
            return super().forward(visible, 1 - infrared)

    for wrong, cause in [
        (IVYOLO, "Maximum"),
        (IVYOLO(ModelConfig(["b", "a"], bi_fusion=False), fusion=Maximum), "built with names"),
        (IVYOLO(CONFIG, backbone=Patches()), "do not fit"),
        (nn.Identity(), "must be an IVYOLO"),
        (Skipped, "override features"),
    ]:
        with pytest.raises(InputError, match=cause):
            IVYOLO.load(path, wrong)
