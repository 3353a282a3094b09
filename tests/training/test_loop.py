import csv
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from ivyolo import InputError, TrainConfig, evaluate, train
from ivyolo.cli.demo_scenes import write_scenes
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.training.config import Recipe

SMALL = {"epochs": 3, "batch_size": 4, "image_size": 64, "device": "cpu"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_scenes(
        tmp_path_factory.mktemp("tiny"), train=7, val=35, size=(64, 48), rotated=False
    )


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return train(TrainConfig(tiny, tmp_path_factory.mktemp("unbroken"), **SMALL))


def assert_same_weights(a, b):
    a, b = (Checkpoint.load(path) for path in (a, b))
    torch.testing.assert_close(
        (a.model.state_dict(), a.training_state),
        (b.model.state_dict(), b.training_state),
        rtol=0,
        atol=0,
    )


def test_it_learns_and_the_checkpoint_gives_the_logged_score(trained, scenes):
    folder = trained.last.parent
    with (folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 30
    assert evaluate(trained.last, scenes)["mAP50"] == float(rows[-1]["mAP50"]) > 70
    assert {"batch.jpg", "detections.jpg", "curves.png", "settings.json"} < {
        p.name for p in folder.iterdir()
    }
    assert len(json.loads((folder / "split.json").read_text())["val"]["frames"]) == 16


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_stopped_resumes_to_the_same_weights(tiny, unbroken, tmp_path, ending):
    command = [sys.executable, "-m", "ivyolo", "train", tiny, "--out", tmp_path, *FLAGS]
    sign = tmp_path / ("last.safetensors" if ending == signal.SIGKILL else "settings.json")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not sign.exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    resumed = train(TrainConfig(tiny, tmp_path, resume=True, device="cpu"))
    assert_same_weights(resumed.last, unbroken.last)
    assert_same_weights(resumed.best, unbroken.best)


def test_a_full_disk_loses_nothing(tiny, unbroken, tmp_path, monkeypatch):
    sync = os.fsync

    def full_after_an_epoch(descriptor):
        if (tmp_path / "last.safetensors").exists() and os.fstat(descriptor).st_size > 1e7:
            raise OSError(28, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full_after_an_epoch) or train(
            TrainConfig(tiny, tmp_path, **SMALL)
        )
    assert len(Checkpoint.load(tmp_path / "last.safetensors").progress["history"]) == 1
    assert_same_weights(
        train(TrainConfig(tiny, tmp_path, resume=True, **SMALL)).last, unbroken.last
    )


def test_an_earlier_run_is_never_overwritten_or_changed(tiny, scenes, unbroken):
    out, before = unbroken.last.parent, unbroken.last.read_bytes()
    for options, message in (
        ({"data": tiny}, "already in use"),
        ({"data": tiny, "resume": True, "seed": 5}, "began with seed 0"),
        ({"data": scenes, "resume": True}, "split has changed"),
    ):
        with pytest.raises(InputError, match=message):
            train(TrainConfig(out=out, **options))
    assert unbroken.last.read_bytes() == before


def test_two_processes(tiny, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        *launch,
        *local,
        "-m",
        "ivyolo",
        "train",
        tiny,
        "--out",
        tmp_path,
        *FLAGS,
        "--accumulate=2",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Epoch 3/3") == 1
    row = Checkpoint.load(tmp_path / "last.safetensors").progress["history"][-1]
    assert row["images"] == 35
    assert evaluate(tmp_path / "last.safetensors", tiny)["mAP50"] == pytest.approx(
        row["mAP50"], abs=0.05
    )


def test_losses_that_stay_infinite_stop_the_run(tiny, tmp_path):
    with pytest.raises(FloatingPointError, match="not finite for 6 steps"):
        train(TrainConfig(tiny, tmp_path, recipe=Recipe(box_gain=1e300), **SMALL))
    assert all(
        t.isfinite().all()
        for t in Checkpoint.load(tmp_path / "last.safetensors").model.parameters()
    )


def test_broken_and_empty_frames_train_with_tensorboard(tiny, tmp_path, caplog):
    pytest.importorskip("tensorboard")
    data = shutil.copytree(tiny.parent, tmp_path / "data")
    shutil.rmtree(data / "labels/train")
    (data / "labels/train").mkdir(), (data / "labels/train/train0000.txt").touch()
    for path in (data / "visible/train/train0003.png", data / "infrared/val/val0000.png"):
        path.write_bytes(path.read_bytes()[:200])
    run = train(TrainConfig(data, tmp_path / "run", **SMALL | {"epochs": 1}, tensorboard=True))
    assert (run.history[0]["box_loss"], run.history[0]["images"]) == (0, 34)
    assert caplog.text.count("train0003.png") == caplog.text.count("val0000.png") == 1
    assert any((tmp_path / "run/tensorboard").iterdir())


def test_fine_tuning_carries_classes_by_name(trained, tiny, tmp_path, caplog):
    (data := tmp_path / "data.yaml").write_text(f"path: {tiny.parent}\nnames: [Person, boat, car]")
    config = TrainConfig(
        data,
        tmp_path / "run",
        weights=trained.last,
        recipe=Recipe(learning_rate=0),
        **SMALL | {"epochs": 1},
    )
    with caplog.at_level(logging.INFO, "ivyolo"):
        new, old = (
            Checkpoint.load(path).model.heads[0] for path in (train(config).last, trained.last)
        )
    assert "classes Person, car; new classes: boat; the angle output is dropped" in caplog.text
    assert torch.equal(new.classes.weight[[0, 2]], old.classes.weight[[2, 0]])
    assert torch.equal(new.box.weight, old.box.weight[:64])
