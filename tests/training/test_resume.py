import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import cv2
import pytest
import torch

from ivyolo import InputError, Recipe, TrainConfig, train
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.training import format_1
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.step import TrainStep
from tests.training.support import assert_same_checkpoints, quick_config, stop_after


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return train(quick_config(tiny, tmp_path_factory.mktemp("unbroken"), seed=5))


@pytest.fixture
def folder(unbroken, tmp_path):
    return shutil.copytree(unbroken.last.parent, tmp_path / "run")


def heed_interrupts():
    """A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.usefixtures("_no_final_files")
def test_a_run_that_is_stopped_resumes_to_the_same_weights(tiny, tmp_path):
    settings = {
        "epochs": 3,
        "batch_size": 8,
        "image_size": 64,
        "validate_every": 3,
        "device": "cpu",
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    out = tmp_path / "stopped"
    command = [sys.executable, "-m", "ivyolo", "train", tiny, "--out", out, "--resume", *flags]
    for ending, sign in ((signal.SIGINT, "settings.json"), (signal.SIGKILL, "last.safetensors")):
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_interrupts
        ) as process:
            while not (out / sign).exists() and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(ending)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode != 0
    resumed = train(TrainConfig(tiny, out, resume=True, device="cpu"))
    unbroken = train(TrainConfig(tiny, tmp_path / "unbroken", **settings))
    assert_same_checkpoints(resumed.last, unbroken.last)
    assert_same_checkpoints(resumed.best, unbroken.best)


@pytest.mark.parametrize("full_at", ["last.safetensors", "best.safetensors"])
@pytest.mark.usefixtures("_no_final_files")
def test_a_full_disk_loses_nothing(tiny, unbroken, tmp_path, monkeypatch, full_at):
    sync = os.fsync

    def full_after_an_epoch(descriptor):
        if (tmp_path / "last.safetensors").exists() and (tmp_path / f".partial.{full_at}").exists():
            raise OSError(28, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_an_epoch)
        with pytest.raises(OSError, match="No space"):
            train(quick_config(tiny, tmp_path, seed=5))
    assert len(Checkpoint.load(tmp_path / "last.safetensors").progress["history"]) == 1
    resumed = train(TrainConfig(tiny, tmp_path, resume=True, device="cpu"))
    assert_same_checkpoints(resumed.last, unbroken.last)
    assert_same_checkpoints(resumed.best, unbroken.best)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "already in use"),
        ({"seed": 0}, "began with seed 5, so it cannot resume with 0"),
        ({"batch_size": 32}, "began with batch_size 4"),
        ({"p2": True}, "began with p2 False"),
        ({"bi_fusion": False}, "began with bi_fusion True"),
        ({"epochs": 1}, "can be raised but not cut"),
        ({"recipe": Recipe(flip=0)}, "began with flip 0.5"),
        ({"homography": [1, 0, 2, 0, 1, 0, 0, 0, 1]}, "began with homography None"),
        ({"thermal": {"black_hot": True}}, "black.hot|thermal"),
    ],
)
def test_other_settings_are_refused(tiny, folder, options, message):
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        train(TrainConfig(tiny, folder, **{"resume": True} | options))
    assert contents(folder) == before


@pytest.mark.parametrize(
    "change",
    ["pixels", "labels", "rotated: true", "labels_from: visible\nhomography: 1 0 2 0 1 0 0 0 1"],
)
def test_other_data_is_refused(tiny, folder, tmp_path, change):
    data, before = shutil.copytree(tiny.parent, tmp_path / "data"), contents(folder)
    if change == "pixels":
        image = str(data / "infrared/train/train0002.png")
        cv2.imwrite(image, 255 - cv2.imread(image, cv2.IMREAD_UNCHANGED))
    elif change == "labels":
        (data / "labels/val/val0001.txt").write_text("")
    else:
        (data / "data.yaml").write_text(tiny.read_text() + change)
    with pytest.raises(InputError, match="split has changed since this run began"):
        train(TrainConfig(data, folder, resume=True))
    assert contents(folder) == before


def test_best_is_never_overwritten_when_last_is_missing(tiny, folder):
    (folder / "last.safetensors").unlink()
    before = contents(folder)
    with pytest.raises(InputError, match=r"last\.safetensors: is missing.*--weights"):
        train(TrainConfig(tiny, folder, resume=True))
    assert contents(folder) == before


@pytest.mark.usefixtures("_no_final_files")
def test_a_finished_run_is_extended_on_data_that_has_moved(tiny, unbroken, folder, tmp_path):
    moved = shutil.copytree(tiny.parent, tmp_path / "moved")
    config = TrainConfig(moved, folder, 4, resume=True, bi_fusion=True, device="cpu")
    assert train(config, on_epoch=stop_after(3)).history[:2] == unbroken.history
    run = train(TrainConfig(moved, folder, resume=True, device="cpu"))
    assert [row["epoch"] for row in run.history] == [1, 2, 3, 4]
    assert Checkpoint.load(run.last).training_state["steps"] == 8


@pytest.fixture
def released_run(tmp_path):
    """Written by the first release; see format1/write.py."""
    with tarfile.open(Path(__file__).with_name("format1") / "unfinished_run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_format_1_state_gives_the_step_that_the_release_took(released_run):
    last = Checkpoint.load(released_run / "run/last.safetensors")
    step = TrainStep(last.model, Recipe(), torch.float32, ProcessGroup(0, 1, torch.device("cpu")))
    step.load_state(format_1.migrate_state(last.training_state, last.model, Recipe()), last.model)
    for parameter in last.model.parameters():
        values = torch.arange(parameter.numel()).square().sin().view(parameter.shape) * 1e-3
        parameter.grad = torch.empty_like(parameter).copy_(values)
    step.set_schedule(0.01, 0.9)
    step.optimizer.step()
    sums = {
        name: (tensor.flatten() * torch.arange(tensor.numel()).cos()).sum().item()
        for name, tensor in last.model.state_dict().items()
    }
    assert sums == pytest.approx(
        json.loads((released_run / "next_step.json").read_text()), abs=1e-4
    )


def test_an_unfinished_format_1_run_resumes(released_run):
    first = Checkpoint.load(released_run / "run/last.safetensors").progress["history"]
    run = train(TrainConfig(released_run / "data", released_run / "run", resume=True, device="cpu"))
    assert (run.history[:1], len(run.history)) == (first, 3)
    assert Checkpoint.load(run.last).training_state["steps"] == 6
