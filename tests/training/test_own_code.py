"""Training with the user's own modules, losses and callbacks, and with frozen parts."""

import pytest
import torch
from torch import nn

from ivyolo import IVYOLO, InputError, ModelConfig, TrainConfig, train
from ivyolo.cli.demo_scenes import NAMES
from ivyolo.model.checkpoint import read_checkpoint
from tests.training.support import (
    NARROW,
    assert_equal,
    assert_same_checkpoints,
    quick_config,
    stop_after,
)


class Gate(nn.Module):
    """With random numbers, and with a parameter that gets no gradient."""

    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(channels, channels, 1, bias=False), nn.Dropout(0.3))
        self.unused = nn.Linear(8, 8, bias=False)

    def forward(self, visible, infrared):
        return infrared + visible * self.gate(infrared).sigmoid()


class Pull(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return (batch.predictions.class_logits.float().mean() - self.offset).square()


def gated(config):
    return IVYOLO(config, fusion=Gate)


def test_own_network_and_loss_train_and_resume_exactly(tiny, tmp_path):
    pull, seen = Pull(), []
    config = quick_config(tiny, tmp_path / "a")
    unbroken = train(config, gated, extra_loss=pull, on_epoch=lambda *call: seen.append(call))
    assert [row for row, _ in seen] == unbroken.history
    assert_equal(seen[-1][1].state_dict(), read_checkpoint(unbroken.last).weights)
    assert pull.offset < 0 < unbroken.history[-1]["extra_loss"]

    stopped = train(
        quick_config(tiny, tmp_path / "b"), gated, extra_loss=Pull(), on_epoch=stop_after(1)
    )
    assert len(stopped.history) == 1
    config = TrainConfig(tiny, tmp_path / "b", resume=True, device="cpu")
    with pytest.raises(InputError, match=r"not ivyolo's \(Gate\).*model="):
        train(config)
    with pytest.raises(InputError, match="began with an extra_loss"):
        train(config, gated)
    assert_same_checkpoints(train(config, gated, extra_loss=Pull()).last, unbroken.last)


@pytest.mark.usefixtures("_no_final_files")
def test_frozen_parts_keep_their_weights_and_statistics(tiny, tmp_path):
    model = IVYOLO(ModelConfig(NAMES, **NARROW))
    model.neck.pool.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    run = train(quick_config(tiny, tmp_path, epochs=1, freeze=["backbone", "heads.*.box"]), model)
    after = read_checkpoint(run.last).weights
    assert_equal(model.state_dict(), after)
    for name in before:
        if name.startswith(("backbone.", "neck.pool.")) or ".box." in name:
            assert_equal(after[name], before[name])
        elif name.endswith(("classes.weight", "running_mean")):
            assert not torch.equal(after[name], before[name]), name
    assert all(parameter.requires_grad for parameter in model.backbone.parameters())


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("bakbone", "no bakbone; it has backbone, "), ("*", "nothing to train")],
)
def test_freezing_nothing_or_everything_is_refused(tiny, tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        train(quick_config(tiny, tmp_path, freeze=pattern))
