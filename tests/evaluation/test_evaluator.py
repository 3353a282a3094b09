"""Scoring weights."""

import json
import shutil
import weakref
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from ivyolo import IVYOLO, Detector, InputError, boxes, evaluate
from ivyolo.data import PairedDataset, open_dataset
from ivyolo.data.identity import TrainedOn
from ivyolo.evaluation import detecting
from ivyolo.evaluation.evaluator import score_detector
from ivyolo.imaging.registration import as_homography
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import InputSettings, ThermalLevels
from tests.data.support import write


@pytest.fixture(scope="module")
def checkpoint(trained):
    return Checkpoint.load(trained.last)


@pytest.fixture(scope="module")
def detector(checkpoint):
    return Detector(checkpoint, precision="float32")


@pytest.fixture(scope="module")
def usual(detector, scenes):
    return evaluate(detector, scenes)


@pytest.fixture
def copied(scenes, tmp_path):
    """The validation frames, as a data set with no splits."""
    for name in ("visible", "infrared", "labels"):
        shutil.copytree(scenes.parent / name / "val", tmp_path / "data" / name)
    return write(tmp_path / "data", {"classes.txt": "\n".join(open_dataset(scenes).names)})


@pytest.fixture(scope="module")
def crowded(scenes, tmp_path_factory):
    """One frame of 11 x 11 training scenes."""
    dataset = open_dataset(scenes, "train")
    visible, infrared = np.zeros((704, 1056, 3), np.uint8), np.zeros((704, 1056), np.uint8)
    rows = []
    for index in range(121):
        sample, x, y = dataset[index % len(dataset)], index % 11 * 96, index // 11 * 64
        visible[y : y + 64, x : x + 96] = sample.visible[..., ::-1]
        infrared[y : y + 64, x : x + 96] = sample.infrared
        corners = (boxes.to_corners(sample.boxes) + torch.tensor([x, y])).flatten(1).tolist()
        for label, row in zip(sample.labels, corners, strict=True):
            rows.append(f"{' '.join(map(str, row))} {dataset.names[label]} 0")
    files = {"visible/a.png": visible, "infrared/a.png": infrared, "labels/a.txt": "\n".join(rows)}
    return write(tmp_path_factory.mktemp("crowded"), files)


def test_no_cap_hides_boxes_that_the_protocol_counts(checkpoint, crowded, monkeypatch):
    detector = Detector(checkpoint, image_size=1056)
    sample = open_dataset(crowded, "all")[0]
    assert len(sample.boxes) > 300
    everything = detector(sample.visible, sample.infrared, 0.001, max_detections=10**5)
    past_limit = (everything.labels.bincount() - 100).clamp(min=0).sum()
    dense_note, limit_note = evaluate(detector, crowded, split="all").notes
    assert "raise --max-detections" in dense_note
    assert limit_note.startswith(f"{past_limit} detections were beyond the limit of 100")

    scores = evaluate(detector, crowded, split="all", protocol="dota")
    monkeypatch.setattr(detecting, "_first_cap", lambda _: 300)  # as on a GPU
    assert evaluate(detector, crowded, split="all", protocol="dota") == scores
    monkeypatch.setattr(detecting, "MOST_DETECTIONS", 300)
    capped = evaluate(detector, crowded, split="all", protocol="dota")
    assert capped["mAP50"] < scores["mAP50"]
    assert capped.notes == ["In 1 images only the best 300 boxes were scored"]


def test_tiles_find_what_the_shrunken_frame_hides(detector, crowded):
    whole, tiled = (
        evaluate(detector, crowded, split="all", protocol="dota", tile=tile)["mAP50"]
        for tile in (False, 96)
    )
    assert whole < 5
    assert tiled > 50


def test_few_images_are_in_memory_at_once(detector, scenes, usual, monkeypatch):
    images, most = [], []
    read = PairedDataset.read

    def counting_read(dataset, frame):
        pair = read(dataset, frame)
        images.append(weakref.ref(pair[1]))
        most.append(sum(image() is not None for image in images))
        return pair

    monkeypatch.setattr(PairedDataset, "read", counting_read)
    monkeypatch.setattr(detecting, "_PIXELS_AT_ONCE", 2 * 96 * 64)
    assert evaluate(detector, scenes)["mAP50"] == pytest.approx(usual["mAP50"])
    assert len(most) == 16
    assert max(most) <= 4


def test_processes_share_the_frames(detector, scenes, usual, monkeypatch):
    monkeypatch.setattr(detecting, "_WINDOW", 5)
    dataset, shares = open_dataset(scenes), []

    def gather(share):
        shares.append(share)
        return shares

    score_detector(detector, dataset, share=(1, 2), gather=gather)
    scores, skipped = score_detector(detector, dataset, share=(0, 2), gather=gather)
    assert (scores.images, skipped) == (16, [])
    assert scores.summary == pytest.approx(usual.summary)


def test_subsets_and_classes(detector, scenes, usual, tmp_path):
    write(tmp_path, {"some.txt": "val0010\r\nval0011.png\r\n"})
    by_list = evaluate(detector, scenes, subset=tmp_path / "some.txt")
    assert by_list == evaluate(detector, scenes, subset="val001[01]")
    assert by_list.images == 2
    name = list(usual.classes)[-1]
    assert evaluate(detector, scenes, classes=[name]).classes == {name: usual.classes[name]}
    with pytest.raises(InputError, match="classes must be among"):
        evaluate(detector, scenes, classes=["cow"])


def test_the_runs_split_is_kept_when_the_data_changes(checkpoint, copied):
    training = open_dataset(copied, "train")
    held_out = [frame.name for frame in open_dataset(copied, "val").frames]
    detector = Detector(replace(checkpoint, trained_on=TrainedOn.of(training).to_json()))
    for path in copied.glob("*/val000[01].*"):
        path.unlink()
    assert [frame.name for frame in open_dataset(copied, "val").frames] != held_out
    scores = evaluate(detector, copied)
    assert scores == evaluate(detector, copied, split="all", subset=held_out)
    assert scores.notes == []
    (note,) = evaluate(detector, copied, split="all").notes
    assert f"trained on {len(training) - 2} of these frames" in note
    (note,) = evaluate(Detector(replace(checkpoint, trained_on=None)), copied).notes
    assert "do not record their training frames" in note


def test_data_from_one_camera(detector, scenes, copied):
    shutil.rmtree(copied / "visible")
    alone = evaluate(detector, copied, split="all", cameras="infrared")
    assert alone.summary == evaluate(detector, scenes, condition="infrared-only").summary
    with pytest.raises(InputError, match="needs more than the infrared"):
        evaluate(detector, copied, split="all", condition="shifted")


def test_stored_levels_and_homography_apply_once(checkpoint, usual, copied):
    for path in (copied / "infrared").iterdir():
        cv2.imwrite(str(path), 255 - cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
    for path in (copied / "visible").iterdir():
        cv2.imwrite(str(path), np.pad(cv2.imread(str(path)), ((7, 0), (30, 0), (0, 0))))
    write(copied, {"data.yaml": "labels_from: infrared"})
    homography = as_homography("1 0 -30 0 1 -7 0 0 1")
    settings = InputSettings(ThermalLevels(black_hot=True), homography)
    detector = Detector(replace(checkpoint, input_settings=settings), precision="float32")
    for data in (copied, open_dataset(copied, "all")):
        assert evaluate(detector, data, split="all").summary == pytest.approx(usual.summary)


def test_an_unreadable_frame_is_counted(detector, copied):
    broken = copied / "visible/val0003.png"
    broken.write_bytes(broken.read_bytes()[:300])
    scores = evaluate(detector, copied, split="all")
    assert scores.images == 15
    assert "1 frames could not be read, and were not scored" in scores.notes


def test_classes_that_one_side_lacks_are_named(detector, copied, tmp_path):
    names = list(detector.names)
    write(copied, {"classes.txt": "\n".join(["cow", *names[1:]])})
    scores = evaluate(detector, copied, split="all", out=tmp_path / "out", save=["coco"])
    assert "The model has no class cow, so those objects are missed" in scores.notes
    assert any(f"The data set has no class {names[0]}" in note for note in scores.notes)
    saved = json.loads((tmp_path / "out/detections.json").read_text())
    assert {(entry["category_id"], entry["category_name"]) for entry in saved} == set(
        enumerate(names[1:], 2)
    )


def test_a_users_own_module(checkpoint, scenes, usual):
    class Mine(IVYOLO):
        def __init__(self, config):
            super().__init__(config)
            self.unchanged = nn.Identity()

        def features(self, visible, infrared):
            return [self.unchanged(x) for x in super().features(visible, infrared)]

    model = Mine(checkpoint.model.config)
    model.load_state_dict(checkpoint.model.state_dict())
    scores = evaluate(Detector(model, checkpoint.image_size, precision="float32"), scenes)
    assert scores["mAP50"] == pytest.approx(usual["mAP50"], abs=0.01)
