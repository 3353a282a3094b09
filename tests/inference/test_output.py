import json
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest

from ivyolo import Detector, InputError, evaluate
from ivyolo.data import open_dataset
from ivyolo.inference.output import write_predictions
from tests.data.support import write
from tests.inference.test_sources import video


def frames_in(path):
    capture = cv2.VideoCapture(str(path))
    return sum(iter(capture.grab, False))


def lines_in(folder):
    return list(map(json.loads, (folder / "detections.jsonl").read_text().splitlines()))


def test_folders_give_pictures_and_files_that_read_back(trained, scenes, tmp_path):
    detector, out = Detector.load(trained.last), tmp_path / "out"
    folders = [scenes.parent / camera / "val" for camera in ("visible", "infrared")]
    frames, objects = write_predictions(detector.stream(*folders), out, ["yolo", "coco", "dota"])
    lines = lines_in(out)
    assert (frames, objects) == (16, sum(len(line["detections"]) for line in lines))
    assert cv2.imread(str(out / "pictures/val0003.jpg")).shape == (64, 2 * 96, 3)

    scores = [
        evaluate(data=scenes, detections=out / name)["mAP50"]
        for name in ("detections.json", "dota")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
    assert scores[0] > 60
    write(out, {"d.yaml": f"visible: {folders[0]}\ninfrared: {folders[1]}\nlabels: labels"})
    relabelled = open_dataset(out / "d.yaml", "all")
    assert relabelled.names == detector.names
    np.testing.assert_allclose(
        relabelled[3].boxes, [own["box"] for own in lines[3]["detections"]], atol=1e-2
    )
    with pytest.raises(InputError, match="already in use"):
        write_predictions(detector.stream(*folders), out)


def test_videos_give_a_video_and_a_line_for_each_frame(trained, tmp_path):
    paths = video(tmp_path / "v.mkv", 30, 1), video(tmp_path / "i.mkv", 10, 0.5)
    write_predictions(Detector.load(trained.last).stream(*paths), tmp_path / "out")
    lines = lines_in(tmp_path / "out")
    assert (lines[0]["cameras"], lines[-1]["cameras"]) == (["visible", "infrared"], ["visible"])
    assert len(lines) == frames_in(tmp_path / "out/annotated.mkv") == 30


def test_a_killed_run_leaves_a_video_that_plays(trained, tmp_path):
    source = cv2.VideoWriter(
        str(tmp_path / "v.mkv"), cv2.VideoWriter.fourcc(*"MJPG"), 30, (320, 256)
    )
    for _ in range(900):
        source.write(np.random.default_rng(0).integers(0, 255, (256, 320, 3), np.uint8))
    source.release()
    out = tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "ivyolo",
        "predict",
        trained.last,
        "--visible",
        tmp_path / "v.mkv",
        "--out",
        out,
    ]
    with subprocess.Popen(command) as process:
        lines = out / "detections.jsonl"
        while process.poll() is None and not (
            lines.exists() and lines.read_text().count("\n") > 100
        ):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    assert frames_in(out / "annotated.mkv") > len(lines_in(out)) - 60
