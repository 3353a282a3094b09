import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from ivyolo import Detector, InputError
from ivyolo.cli import app, info
from ivyolo.model.checkpoint import Checkpoint


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_calibrate_adds_ranges_and_changes_nothing_else(trained, scenes, tmp_path):
    before = replace(Checkpoint.load(trained.best), activation_ranges={})
    before.save(tmp_path / "old.safetensors")
    command = "calibrate", tmp_path / "old.safetensors", scenes, "--split=val", "--out"
    invoke(*command, tmp_path / "new.safetensors")
    after = Checkpoint.load(tmp_path / "new.safetensors")
    torch.testing.assert_close(after.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)
    assert replace(after, model=before.model, activation_ranges={}) == before
    pair = [scenes.parent / camera / "val/val0000.png" for camera in ("visible", "infrared")]
    assert len(Detector(after, precision="int8")(*pair))
    with pytest.raises(InputError, match="already in use"):
        invoke(*command, tmp_path / "old.safetensors")


def test_info_counts_what_the_network_holds(trained, monkeypatch):
    monkeypatch.setattr(info, "_TIMING_SECONDS", 0)
    report = json.loads(invoke("info", trained.best, "--json", "--image-size=64"))
    model = Checkpoint.load(trained.best).model
    width, height = (-(-int(side) // 32) * 32 for side in report["measured_at"].split("x"))
    flops = []
    for conv in (m for m in model.modules() if isinstance(m, torch.nn.Conv2d)):
        conv.register_forward_hook(
            lambda m, _, y: flops.append(2 * y.numel() * m.weight[0].numel())
        )
    model(torch.zeros(1, 3, height, width), torch.zeros(1, 1, height, width))
    assert report["gflop"] == pytest.approx(sum(flops) / 1e9, abs=0.006)
    assert report["parameters"] == sum(p.numel() for p in model.parameters())
    assert (report["names"], report["image_size"]) == (model.config.names, 96)
    assert report["float32_ms"] > 0
