"""``ivyolo predict``: what it writes, and that other tools and our own take it."""

import errno
import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from ivyolo import InputError, evaluate
from ivyolo.cli import app
from ivyolo.data import open_dataset
from ivyolo.data.identity import TrainedOn
from ivyolo.imaging.video_writer import VideoWriter
from ivyolo.model.checkpoint import Checkpoint
from tests.data.support import write

EVERY_FORMAT = ["--save=yolo", "--save=coco", "--save=dota"]


def ivyolo(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def lines_in(folder):
    return list(map(json.loads, (folder / "detections.jsonl").read_text().splitlines()))


def frames_in(path):
    with av.open(path) as container:
        return sum(packet.size > 0 for packet in container.demux())


def video(path, images, rate=10):
    with VideoWriter(path, rate) as writer:
        for index, image in enumerate(images):
            writer.write(image if image.ndim == 3 else np.dstack([image] * 3), index / rate)
    return path


def sources(data, split="val"):
    return [f"--{camera}={data / camera / split}" for camera in ("visible", "infrared")]


@pytest.fixture(scope="module")
def out(trained, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predicted")
    said = ivyolo("predict", trained.last, *sources(scenes.parent), "--out", folder, *EVERY_FORMAT)
    objects = sum(len(line["detections"]) for line in lines_in(folder))
    assert said == f"{objects} objects in 16 frames; results are in {folder}\n"
    return folder


def assert_labels_are_the_detections(dataset, folder, key="box"):
    lines = lines_in(folder)
    assert len(dataset) == len(lines)
    for sample, line in zip(dataset, lines, strict=True):
        assert sample.labels.tolist() == [entry["label"] for entry in line["detections"]]
        expected = np.reshape([entry[key] for entry in line["detections"]], (-1, 5))
        np.testing.assert_allclose(sample.boxes, expected, atol=0.02)


def test_every_result_file_scores_the_same(out, scenes):
    names = (
        "detections.jsonl",
        "detections.json",
        "dota",
        "annotations/instances_default.json",
        "",
    )
    scores = [evaluate(data=scenes, detections=out / name) for name in names]
    assert scores[0]["mAP50"] > 60
    for other in scores:
        assert (other.summary, other.notes) == (pytest.approx(scores[0].summary), [])


def test_pictures_and_an_unused_folder(out, trained, scenes):
    assert cv2.imread(str(out / "pictures/val0003.jpg")).shape == (64, 2 * 96, 3)
    with pytest.raises(InputError, match="already in use"):
        ivyolo("predict", trained.last, *sources(scenes.parent), "--out", out)


def test_our_own_training_takes_the_data_set(out, scenes):
    dataset = open_dataset(out, "all")
    assert (dataset.names, list(dataset.skipped)) == (open_dataset(scenes).names, [])
    assert_labels_are_the_detections(dataset, out)
    original = scenes.parent / "infrared/val/val0003.png"
    assert (out / "images_ir/val0003.png").read_bytes() == original.read_bytes()


@pytest.mark.filterwarnings("ignore:Loading COCO polygon")
def test_supervision_takes_the_data_set(out):
    supervision = pytest.importorskip("supervision")
    images, load = str(out / "images"), supervision.DetectionDataset
    for dataset in (
        load.from_yolo(images, str(out / "labels"), str(out / "data.yaml"), is_obb=True),
        load.from_coco(images, str(out / "annotations/instances_default.json")),
    ):
        by_name = {Path(path).stem: boxes for path, boxes in dataset.annotations.items()}
        assert len(by_name) == 16
        for line in lines_in(out):
            imported, entries = by_name[line["frame"]], line["detections"]
            assert [dataset.classes[c] for c in imported.class_id] == [e["name"] for e in entries]
            expected = np.reshape([entry["xyxy"] for entry in entries], (-1, 4))
            np.testing.assert_allclose(imported.xyxy, expected, atol=0.51)


def test_one_camera_and_coco_alone(trained, scenes, tmp_path):
    infrared = scenes.parent / "infrared/val"
    ivyolo("predict", trained.last, "--infrared", infrared, "--out", tmp_path, "--save=coco")
    assert_labels_are_the_detections(open_dataset(tmp_path, "all", cameras="infrared"), tmp_path)


def test_classes_are_numbered_as_eval_numbers_them(out, trained, scenes, tmp_path):
    def numbers(folder):
        entries = json.loads((folder / "detections.json").read_text())
        return {entry["category_name"]: entry["category_id"] for entry in entries}

    ivyolo("eval", scenes, "--weights", trained.last, "--out", tmp_path / "eval", "--save=coco")
    checkpoint = Checkpoint.load(trained.last)
    names = checkpoint.model.config.names
    assert numbers(out) == numbers(tmp_path / "eval") == {n: i for i, n in enumerate(names, 1)}

    # Weights that were trained on a COCO file keep its ids.
    data = shutil.copytree(
        out, tmp_path / "data", ignore=shutil.ignore_patterns("labels", "*.yaml")
    )
    labels = json.loads((data / "annotations/instances_default.json").read_text())
    for entry in labels["categories"]:
        entry["id"] *= 10
    for entry in labels["annotations"]:
        entry["category_id"] *= 10
    write(data, {"l.json": labels, "data.yaml": "train: images\ntrain_labels: l.json"})
    record = TrainedOn.of(open_dataset(data, "train")).to_json()
    weights = tmp_path / "w.safetensors"
    replace(checkpoint, trained_on=record).save(weights)
    ivyolo("predict", weights, *sources(scenes.parent), "--out", tmp_path / "p", "--save=coco")
    ivyolo(
        "eval", data, "--split=all", "--weights", weights, "--out", tmp_path / "e", "--save=coco"
    )
    expected = {name: 10 * number for name, number in numbers(out).items()}
    assert numbers(tmp_path / "p") == numbers(tmp_path / "e") == expected


def test_cameras_that_differ(trained, scenes, tmp_path):
    """The visible camera is turned and has twice the pixels, and the labels are upright."""
    data, out = tmp_path / "data", tmp_path / "out"
    to_visible = np.vstack((cv2.getRotationMatrix2D((0, 0), 4, 2), (0, 0, 1)))
    to_visible[:2, 2] = 5, 20
    for name in ("infrared", "labels"):
        shutil.copytree(scenes.parent / name / "val", data / name / "val")
    for path in (scenes.parent / "visible/val").iterdir():
        image = cv2.warpPerspective(cv2.imread(str(path)), to_visible, (220, 160))
        write(data, {f"visible/val/{path.name}": image})
    homography = " ".join(map(str, np.linalg.inv(to_visible).flat))
    names = open_dataset(scenes).names
    settings = f"names: {names}\nlabels_from: infrared\nrotated: false\nhomography: {homography}"
    write(data, {"data.yaml": settings})
    options = ["--homography", homography, "--confidence=0.001", "--no-pictures", *EVERY_FORMAT]
    ivyolo("predict", trained.last, *sources(data), "--out", out, *options)

    direct = evaluate(trained.last, data, out=tmp_path / "eval", save=["coco", "dota"])
    assert direct["mAP50"] > 60
    for folder in (out, tmp_path / "eval"):
        for name in ("detections.json", "dota"):
            scores = evaluate(data=data, detections=folder / name)
            assert scores["mAP50-95"] == pytest.approx(direct["mAP50-95"], abs=0.01)
    saved = open_dataset(out, "all")
    assert saved.homography is None
    np.testing.assert_array_equal(saved[0].visible, open_dataset(data)[0].visible)
    first = lines_in(out)[0]["detections"][0]
    np.testing.assert_allclose(saved[0].boxes[0], first["infrared_box"], atol=0.02)


def test_choosing_classes_and_confidences(out, trained, scenes, tmp_path):
    def found(folder):
        return [(e["name"], e["score"]) for line in lines_in(folder) for e in line["detections"]]

    first, second, *_ = open_dataset(scenes).names
    middle = np.median([score for name, score in found(out) if name == first]) + 1e-5
    options = [f"--classes={first},1", f"--confidence={first}={middle}", "--confidence=0.3"]
    ivyolo("predict", trained.last, *sources(scenes.parent), "--out", tmp_path, *options)
    lowest = {first: middle, second: 0.3}
    assert found(tmp_path) == [row for row in found(out) if row[1] > lowest.get(row[0], 1)]
    with pytest.raises(InputError, match="confidence must be a number"):
        ivyolo("predict", trained.last, "--visible=a", "--out=b", "--confidence=car")


def test_class_agnostic_nms_and_tiles(trained, scenes, tmp_path):
    def count(*options):
        folder = tmp_path / "".join(options or "plain")
        images = sources(scenes.parent, "val/val0001.png")
        ivyolo("predict", trained.last, *images, "--out", folder, "--confidence=0.001", *options)
        return len(lines_in(folder)[0]["detections"])

    assert count("--class-agnostic") < count() < count("--tile-size=48")


def test_what_was_cut_or_lost_is_said(trained, scenes, tmp_path, caplog):
    for camera in ("visible", "infrared"):
        shutil.copytree(scenes.parent / camera / "val", tmp_path / camera / "val")
        write(tmp_path, {f"{camera}/val/val0002.png": "broken"})
    out = tmp_path / "out"
    said = ivyolo("predict", trained.last, *sources(tmp_path), "--out", out, "--max-detections=1")
    cut = sum(line.get("truncated", False) for line in lines_in(out))
    assert cut > 0
    assert f"{cut} frames had more objects than were kept" in caplog.text
    assert "in 15 frames" in said
    assert "Lost on the way in: unreadable images: 2" in caplog.text


def test_videos_give_a_video_tracks_and_a_data_set(trained, scenes, tmp_path):
    pytest.importorskip("trackers")
    sample, out = open_dataset(scenes)[1], tmp_path / "out"
    visible = video(tmp_path / "v.mkv", [sample.visible] * 12)
    infrared = video(tmp_path / "i.mkv", [sample.infrared] * 10)
    options = ["--visible", visible, "--infrared", infrared, "--save=mot", "--save=yolo"]
    ivyolo("predict", trained.last, "--out", out, *options)
    lines = lines_in(out)
    assert (lines[0]["cameras"], lines[-1]["cameras"]) == (["visible", "infrared"], ["visible"])
    assert len(lines) == frames_in(out / "annotated.mkv") == 12
    assert len(open_dataset(out, "all")) == 10

    expected = [
        [number, entry["track_id"], *entry["xyxy"], entry["score"], -1, -1, -1]
        for number, line in enumerate(lines, 1)
        for entry in line["detections"]
        if entry["track_id"] is not None
    ]
    tracks = np.loadtxt(out / "mot.txt", delimiter=",")
    tracks[:, 4:6] += tracks[:, 2:4]
    assert len(tracks) > 10
    np.testing.assert_allclose(tracks, expected, atol=0.002)


@pytest.mark.parametrize(
    "name",
    [
        *("detections.jsonl", "detections.json", "instances_default.json", "Task1_car.txt"),
        *("val0015.txt", "val0015.jpg", "val0015.png"),
    ],
)
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_fails_the_run(trained, scenes, tmp_path, monkeypatch, name):
    open_path = Path.open

    def open_on_a_full_disk(path, mode="r", *arguments, **options):
        if path.name == name and tmp_path in path.parents:
            path, mode = Path("/dev/full"), mode.replace("x", "w")
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    images = sources(scenes.parent, "val/val0015.png")
    with pytest.raises(OSError, match=name) as error:
        ivyolo("predict", trained.last, *images, "--out", tmp_path, "--confidence=0", *EVERY_FORMAT)
    assert error.value.errno == errno.ENOSPC


def test_a_killed_run_leaves_a_video_that_plays(trained, tmp_path):
    source = video(tmp_path / "v.mkv", [np.zeros((64, 96), np.uint8)] * 3000, rate=30)
    out = tmp_path / "out"
    command = [sys.executable, "-m", "ivyolo", "predict", trained.last, "--visible", source]
    lines = out / "detections.jsonl"
    with subprocess.Popen([*command, "--out", out]) as process:
        while process.poll() is None and (not lines.exists() or lines.stat().st_size < 10_000):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    assert frames_in(out / "annotated.mkv") > len(lines_in(out)) - 60 > 0
