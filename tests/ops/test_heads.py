"""The kernels at the ends of the heads, against the network's own heads in float64."""

import pytest
import torch

from ivyolo.inference.heads import HeadEnds
from ivyolo.model import ModelConfig
from ivyolo.model.head import Head, by_anchor, decode
from ivyolo.ops import heads as kernels
from ivyolo.ops.anchors import anchor_points

CASES = {
    "the default": (ModelConfig(["a", "b"], rotated=True), torch.float16),
    "a width and bins that are no powers of 2, and two blocks of classes": (
        ModelConfig(list("abcdefghijklmnopq"), scale="s", p2=False, bins=20),
        torch.float32,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_scores_and_boxes_equal_the_heads(case, layer_device):
    config, dtype = CASES[case]
    width, image_size = config.size.head_width, (32, 96)
    heads = torch.nn.ModuleList(Head(8, stride, config) for stride in config.strides)
    for parameter in heads.requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    features = [
        torch.randn(2, width, image_size[0] // stride, image_size[1] // stride).to(dtype)
        for stride in config.strides
    ]
    anchors = anchor_points(image_size, config.strides, torch.device("cpu"))
    chosen = torch.stack([torch.randperm(len(anchors))[:41] for _ in range(2)])
    chosen[:, :2] = torch.tensor([0, len(anchors) - 1])

    on_device = [x.to(layer_device) for x in features]
    ends = HeadEnds(heads.to(layer_device), config.strides)
    output = ends(on_device, on_device, anchors.to(layer_device))
    boxes = output.decode(chosen.to(layer_device))

    levels = list(zip(heads.cpu().double(), features, strict=True))
    scores = by_anchor([head.classes(x.double()) for head, x in levels]).sigmoid()
    every_box = decode(by_anchor([head.box(x.double()) for head, x in levels]), anchors)
    torch.testing.assert_close(output.scores.cpu().double(), scores, rtol=0, atol=1e-6)
    expected = every_box.take_along_dim(chosen[..., None], dim=1)
    torch.testing.assert_close(boxes.cpu().double(), expected, rtol=1e-5, atol=1e-3)


def test_levels_that_do_not_halve_are_refused():
    features = [torch.empty(1, 16, side, side, device="meta") for side in (5, 2)]
    weight, bias = torch.empty(2, 3, 16, device="meta"), torch.empty(2, 3, device="meta")
    with pytest.raises(ValueError, match=r"features\[0\] has shape"):
        kernels.class_scores(features, weight, bias)
