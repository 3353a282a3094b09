import csv
import gc
import json
import logging
import os
import shutil
import subprocess
import sys
import weakref

import pytest
import torch

from ivyolo import Detector, InputError, Recipe, TrainConfig, evaluate, train
from ivyolo.cli.demo_scenes import write_scenes
from ivyolo.data import open_dataset
from ivyolo.data.identity import TrainedOn
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import ThermalLevels
from ivyolo.training import loop
from ivyolo.training.history import epochs_without_gain
from tests.training.support import assert_same_checkpoints, quick_config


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


def test_two_processes(tmp_path, caplog):
    """With more validation frames than one process takes at a time."""
    data = write_scenes(tmp_path / "data", train=4, val=35, size=(64, 48), rotated=False)
    out = tmp_path / "run"
    launch = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    local = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    flags = "--epochs=2 --batch-size=4 --accumulate=2 --image-size=64 --device=cpu"
    command = [sys.executable, *f"{launch} {local} -m ivyolo train {flags}".split(), data]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(
        [*command, "--out", out], capture_output=True, text=True, env=environment, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Epoch 2/2") == 1
    row = Checkpoint.load(out / "last.safetensors").progress["history"][-1]
    assert row["images"] == 35
    assert evaluate(out / "last.safetensors", data)["mAP50"] == pytest.approx(
        row["mAP50"], abs=0.05
    )

    train(TrainConfig(data, out, resume=True, device="cpu"))
    assert "had processes 2 and now has 1" in caplog.text


def test_losses_that_stay_infinite_stop_the_run(tiny, tmp_path):
    with pytest.raises(FloatingPointError, match="not finite for 4 steps"):
        train(quick_config(tiny, tmp_path, recipe=Recipe(box_gain=1e300)))
    saved = Checkpoint.load(tmp_path / "last.safetensors").model
    assert all(tensor.isfinite().all() for tensor in saved.parameters())


def test_broken_and_empty_frames_train_with_tensorboard(tiny, tmp_path, caplog):
    pytest.importorskip("tensorboard")
    data = shutil.copytree(tiny.parent, tmp_path / "data")
    for path in sorted((data / "labels/train").iterdir())[1:]:
        path.unlink()
    for path in (data / "visible/train/train0003.png", data / "infrared/val/val0000.png"):
        path.write_bytes(path.read_bytes()[:200])
    run = train(quick_config(data, tmp_path / "run", batch_size=2, tensorboard=True))
    assert run.history[0]["images"] == 2
    assert caplog.text.count("train0003.png") == caplog.text.count("val0000.png") == 1
    assert any((tmp_path / "run/tensorboard").iterdir())

    (data / "labels/train/train0000.txt").write_text("")
    with pytest.raises(InputError, match="no boxes to learn from"):
        train(quick_config(data, tmp_path / "no boxes"))
    assert not (tmp_path / "no boxes").exists()


@pytest.mark.usefixtures("_no_final_files")
def test_one_cameras_data_trains_as_that_camera_of_pairs_does(tiny, tmp_path):
    data = shutil.copytree(tiny.parent, tmp_path / "data")
    shutil.rmtree(data / "visible")
    (data / "data.yaml").write_text(tiny.read_text().replace("visible/", "infrared/"))
    alone = train(quick_config(data, tmp_path / "alone", epochs=1))
    never_blank = Recipe(visible_dropout=0, infrared_dropout=0, drift=0)
    config = quick_config(
        tiny, tmp_path / "pairs", epochs=1, cameras="infrared", recipe=never_blank
    )
    assert_same_checkpoints(alone.last, train(config).last)


def test_a_run_stores_how_its_images_were_read_and_leaves_the_process_alone(
    tiny, tmp_path, monkeypatch
):
    data = tmp_path / "data.yaml"
    data.write_text(f"path: {tiny.parent}\nlabels_from: infrared\n{tiny.read_text()}")
    matrix = [[1, 0, 2], [0, 1, 0], [0, 0, 1]]
    config = quick_config(
        data, tmp_path / "run", image_size=32, homography=matrix, thermal={"black_hot": True}
    )
    engines = weakref.WeakSet()

    def watched(*arguments):
        detector = Detector(*arguments)
        engines.add(detector.engine)
        return detector

    monkeypatch.setattr(loop, "Detector", watched)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    random_state, alive = torch.get_rng_state(), []
    gc.disable()  # an engine that only the collector frees would hold on to its CUDA graphs
    try:
        run = train(config, on_epoch=lambda *_: alive.append(len(engines)))
    finally:
        gc.enable()
    assert alive == [0, 0]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic) == (True, False)

    best = Checkpoint.load(run.best)
    assert best.input_settings.thermal == ThermalLevels(black_hot=True)
    assert best.input_settings.homography.tolist() == matrix
    assert best.input_settings.homography.infrared_size == best.source_size == (64, 48)
    assert best.activation_ranges.keys() == Checkpoint.load(run.last).activation_ranges.keys()
    assert Detector.load(run.best, device="cpu", precision="int8").names == best.model.config.names
    described = open_dataset(tmp_path / "run/data.yaml", "train")
    assert TrainedOn.from_json(best.trained_on).recognises(described) == [True] * 7
    assert described.homography == best.input_settings.homography


def test_tiles_train_and_validate_at_the_frames_own_scale(tmp_path, caplog):
    data = write_scenes(tmp_path / "data", train=1, val=1, size=(160, 112))
    with caplog.at_level(logging.INFO, "ivyolo"):
        run = train(quick_config(data, tmp_path / "run", epochs=1, tile=True))
    assert "1 pairs in 6 tiles" in caplog.text
    assert Detector.load(run.last).tile_size == 64
    assert evaluate(run.last, data, tile=True)["mAP50"] == run.history[0]["mAP50"]


@pytest.mark.usefixtures("_no_final_files")
def test_patience_counts_from_the_first_best_epoch(tiny, tmp_path):
    scores = [1.0, None, 3.0, 3.0, 2.0, None]
    history = [{"epoch": epoch, "mAP50-95": score} for epoch, score in enumerate(scores)]
    assert epochs_without_gain(history) == 2
    config = quick_config(tiny, tmp_path, epochs=9, patience=2, recipe=Recipe(learning_rate=0))
    assert len(train(config).history) == 3


@pytest.mark.usefixtures("_no_final_files")
def test_fine_tuning_keeps_its_start_unless_it_does_better(trained, scenes, tmp_path):
    harmful = Recipe(learning_rate=0.3)
    run = train(TrainConfig(scenes, tmp_path, 1, 48, weights=trained.last, recipe=harmful))
    start, end = run.history
    assert (start["epoch"], start["box_loss"], run.best_epoch) == (0, None, 0)
    assert start["mAP50-95"] == trained.history[-1]["mAP50-95"] > end["mAP50-95"]
    assert evaluate(run.best, scenes)["mAP50-95"] == start["mAP50-95"]
    assert "best.safetensors: epoch 0" in run.summary()


@pytest.mark.usefixtures("_no_final_files")
def test_fine_tuning_carries_classes_by_name(trained, tiny, tmp_path, caplog):
    (data := tmp_path / "data.yaml").write_text(f"path: {tiny.parent}\nnames: [Person, boat, car]")
    still = Recipe(learning_rate=0)
    config = TrainConfig(data, tmp_path / "run", 1, 8, weights=trained.last, recipe=still)
    with caplog.at_level(logging.INFO, "ivyolo"):
        new, old = (
            Checkpoint.load(path).model.heads[0] for path in (train(config).last, trained.last)
        )
    assert "classes Person, car; new classes: boat; the angle output is dropped" in caplog.text
    assert torch.equal(new.classes.weight[[0, 2]], old.classes.weight[[2, 0]])
    assert torch.equal(new.box.weight, old.box.weight[:64])
