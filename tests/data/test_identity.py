"""Knowing frames by their content: for scoring, and for resuming a run."""

import json

import pytest

from ivyolo.data import open_dataset
from ivyolo.data.identity import TrainedOn
from tests.data.support import ROW, coco, frame_names, pairs, write

NAMES = [f"{number:02}" for number in range(15)]


def trained_on(root, **options):
    return json.loads(json.dumps(TrainedOn.of(open_dataset(root, "train", **options)).to_json()))


@pytest.mark.parametrize("cameras", [None, "infrared"])
def test_a_made_split_never_validates_on_training_frames(cameras, tmp_path):
    weights = trained_on(write(tmp_path, pairs(NAMES)), cameras=cameras)
    (tmp_path / "visible/03.png").unlink()
    for folder, suffix in (("visible", "png"), ("infrared", "png"), ("labels", "txt")):
        (tmp_path / folder / f"14.{suffix}").rename(tmp_path / folder / f"0.{suffix}")
    assert frame_names(open_dataset(tmp_path)) != ["0", "12", "13"]
    dataset = open_dataset(tmp_path, trained_on=weights)
    assert frame_names(dataset) == ["0", "12", "13"]


def test_training_frames_in_the_owners_split_are_kept_and_recognised(tmp_path):
    files = pairs(["train/1", "train/2", "val/1", "val/copy"])
    for camera in ("visible", "infrared"):
        files[f"{camera}/val/copy.png"] = files[f"{camera}/train/2.png"]
    weights = trained_on(write(tmp_path, files))
    dataset = open_dataset(tmp_path, trained_on=weights)
    assert TrainedOn.from_json(weights).recognises(dataset) == [False, True]


def test_fine_tuned_weights_remember_both_data_sets_and_the_last_ids(tmp_path):
    first = write(tmp_path / "first", pairs("b"))
    second = write(
        tmp_path / "second", pairs("a", labels=None) | {"l.json": coco("a.png", {7: "car"})}
    )
    weights = TrainedOn.from_json(trained_on(second)).after(trained_on(first))
    assert [weights.recognises(open_dataset(root)) for root in (first, second)] == [[True], [True]]
    assert weights.category_ids == {"car": 7}


@pytest.mark.parametrize(
    ("files", "change"),
    [
        ({"notes.txt": "x"}, None),
        (pairs("b"), "its frames have changed"),
        ({"labels/a.txt": ""}, "its labels or classes have changed"),
        ({"infrared/a.png": 1}, "its images have changed"),
        ({"data.yaml": "rotated: true"}, "its kind of box has changed"),
        ({"data.yaml": "homography: 1 0 1 0 1 0 0 0 1"}, "its homography has changed"),
    ],
)
def test_a_record_notices_changes(files, change, tmp_path):
    record = json.loads(json.dumps(open_dataset(write(tmp_path, pairs("a"))).record()))
    assert open_dataset(write(tmp_path, files)).change_since(record) == change


@pytest.mark.parametrize(
    ("rows", "format_1_hash"),
    [
        (ROW, "a828f9055245667dc57d8f1a3457dc89b954db4880d7aa153fc1326d4d9c1936"),
        (ROW * 2, "8869e505fc8b522be2771590508bd7b531ca93334c78f830ba4104ec21a058d3"),
    ],
)
def test_a_record_of_format_1_still_matches(rows, format_1_hash, tmp_path):
    """The hashes are from a format 1 run on these files, which counted a repeated row twice."""
    record = {"hash": format_1_hash, "origin": "folders", "frames": ["a"]}
    assert (
        open_dataset(write(tmp_path, pairs("a") | {"labels/a.txt": rows})).change_since(record)
        is None
    )
    assert open_dataset(write(tmp_path, {"labels/a.txt": ""})).change_since(record)
