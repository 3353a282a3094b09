import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ivyolo.imaging.registration import as_homography
from tests.data.support import write


def test_help_needs_no_torch():
    code = (
        "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules));"
        " from ivyolo.cli import main; main()"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", code, "train", "--help"], text=True
    ).endswith("False\n")


def test_doctor(cli):
    report = cli("doctor").stdout
    assert report.count("  ok  ") >= 10
    assert "MISSING" not in report


def test_demo(cli, tmp_path):
    assert "mAP50" in cli("demo", "--epochs=1", cwd=tmp_path).stdout
    assert (tmp_path / "runs/demo/run/detections.jpg").exists()


def test_eval_and_predict(cli, trained, scenes, tmp_path):
    scores = json.loads(cli("eval", scenes, "--weights", trained.last, "--json").stdout)
    assert (scores["protocol"], scores["mAP50"]) == ("coco", trained.history[-1]["mAP50"])
    images = [
        f"--{camera}={scenes.parent / camera / 'val/val0001.png'}"
        for camera in ("visible", "infrared")
    ]
    cli("predict", trained.best, *images, "--out", tmp_path)
    assert json.loads((tmp_path / "detections.jsonl").read_text())["detections"]


def test_check_data_names_what_is_wrong(cli, scenes, tmp_path):
    data = shutil.copytree(scenes.parent, tmp_path / "data")
    for camera in ("visible", "infrared"):
        shutil.copy(data / camera / "train/train0005.png", data / camera / "val/val0002.png")
    (data / "infrared/train/train0007.png").unlink()
    broken = data / "visible/val/val0009.png"
    broken.write_bytes(broken.read_bytes()[:300])
    text = cli("check-data", data, cwd=tmp_path).stdout
    report = json.loads((tmp_path / "runs/check-data/report.json").read_text())
    assert [split["pairs"] for split in report["splits"].values()] == [95, 15]
    assert (len(report["skipped"]), len(report["in_two_splits"])) == (2, 1)
    assert all(name in text for name in ("train0005", "train0007", "val0009", "truck", "sheet.jpg"))


def test_register(cli, tmp_path):
    write(tmp_path, {"p.txt": "0 0 5 7\n10 0 25 7\n10 10 25 27\n0 10 5 27"})
    cli("register", tmp_path / "p.txt", "--out", tmp_path / "h.yaml")
    np.testing.assert_allclose(
        as_homography(str(tmp_path / "h.yaml")), [[2, 0, 5], [0, 2, 7], [0, 0, 1]], atol=1e-6
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict a.png --visible a.png --out out", "a.png: not a checkpoint"),
        ("predict WEIGHTS --visible a.png --infrared bad.png --out out", "bad.png: not an image"),
        ("train data --out out", "{folder}/data/labels/a.txt, line 1: 2 fields"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(cli, trained, tmp_path, command, message):
    write(
        tmp_path,
        {
            "a.png": 1,
            "bad.png": "?",
            "data/rgb/a.png": 1,
            "data/ir/a.png": 1,
            "data/labels/a.txt": "0 1",
        },
    )
    words = [trained.last if word == "WEIGHTS" else word for word in command.split()]
    (line,) = cli(*words, fails=True, cwd=tmp_path).stderr.splitlines()
    assert line.startswith(f"error: {message.format(folder=tmp_path)}")
    assert not (tmp_path / "out").exists()
