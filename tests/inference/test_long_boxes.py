import numpy as np
import pytest
import torch

from ivyolo import IVYOLO, Detector, ModelConfig
from ivyolo.model.checkpoint import Checkpoint


@pytest.mark.parametrize(("image_size", "warnings"), [(960, 0), (1280, 1)])
@torch.no_grad()
def test_a_size_past_the_heads_reach_gets_one_warning(image_size, warnings, caplog):
    model = IVYOLO(ModelConfig(["train"], p2=False, cameras="infrared"))
    model.heads[-1].classes.bias.fill_(5)
    model.heads[-1].box.bias.view(4, -1)[:, -1] = 50  # every side is as far as it can be
    detector = Detector(Checkpoint(model, 640), image_size)
    for _ in range(2):
        assert len(detector(None, np.zeros((32, 640), np.uint8)))
    assert caplog.text.count("large objects may be split") == warnings
