"""Which files make a pair."""

import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.opening import image_pairs
from tests.data.support import BOX, ROW, left_out, pairs, write

HASHES = "0a1b2c3d4e5f60718293a4b5c6d7e8f9", "f9e8d7c6b5a493827160f5e4d3c2b1a0"


@pytest.mark.parametrize(
    ("visible", "infrared", "labels"),
    [
        ("000_rgb", "000_tir", "000_rgb"),
        ("rgb_000", "ir_000", "000"),
        ("000-color", "000-thermal", "000-thermal"),
        ("RGB7", "IR7", "IR7"),
        ("DJI_20210727151458_0015_W", "DJI_20210727151458_0015_T", "DJI_20210727151458_0015_T"),
        ("DJI_20210727151459_0015_V", "DJI_20210727151500_0015_T", "DJI_20210727151500_0015_T"),
        ("DJI_0015_Z", "DJI_0015_T", "DJI_0015_Z"),
        (f"a_jpg.rf.{HASHES[0]}", f"a_png.rf.{HASHES[1]}", f"a_png.rf.{HASHES[1]}"),
    ],
)
@pytest.mark.parametrize("folders", [("rgb", "tir"), ("images", "images")])
def test_names_that_pair(folders, visible, infrared, labels, tmp_path):
    if folders[0] == folders[1] and ".rf." in visible:
        visible, infrared, labels = (
            name.replace("a_", f"a_{camera}_")
            for name, camera in ((visible, "rgb"), (infrared, "ir"), (labels, "ir"))
        )
    files = {f"{folders[0]}/{visible}.png": 10, f"{folders[1]}/{infrared}.png": 200}
    dataset = open_dataset(write(tmp_path, files | {f"labels/{labels}.txt": ROW}))
    (sample,) = dataset
    assert (sample.visible.max(), sample.infrared.max(), sample.boxes.tolist()) == (10, 200, [BOX])
    assert left_out(dataset) == []


def test_dji_numbers_repeat_between_flights(tmp_path):
    times = {"151458": "151459", "161000": "161000", "171000": "171009"}
    for level, (visible, infrared) in enumerate(times.items()):
        write(tmp_path, {f"rgb/DJI_20210727{visible}_0001_W.JPG": level})
        write(tmp_path, {f"ir/DJI_20210727{infrared}_0001_T.JPG": level})
    dataset = open_dataset(write(tmp_path, {"labels/DJI_20210727161000_0001_T.txt": ROW}))
    found = [(s.visible.max(), s.infrared.max(), len(s.boxes)) for s in dataset]
    assert found == [(0, 0, 0), (1, 1, 1)]
    assert left_out(dataset) == ["no infrared partner", "no visible partner"]


def test_two_dji_lenses_need_a_choice(tmp_path):
    lenses = {"W": 1, "Z": 2, "T": 3}
    files = {f"images/DJI_20210727151458_0015_{lens}.JPG": level for lens, level in lenses.items()}
    write(tmp_path, files | {"labels/DJI_20210727151458_0015_T.txt": ROW})
    with pytest.raises(InputError, match=r"T\.JPG: its partner could be .*W\.JPG or .*Z\.JPG"):
        open_dataset(tmp_path)
    (sample,) = open_dataset(write(tmp_path, {"data.yaml": "rgb_ending: _Z"}))
    assert (sample.visible.max(), sample.infrared.max(), len(sample.boxes)) == (2, 3, 1)


def test_roboflows_augmented_copies_do_not_pair(tmp_path):
    files = {f"rgb/a_jpg.rf.{value}.jpg": 1 for value in HASHES} | {"ir/a_jpg.rf.abc.jpg": 2}
    with pytest.raises(InputError, match="its partner could be"):
        open_dataset(write(tmp_path, files | {"labels/a.txt": ROW}))


def test_each_recording_may_have_its_own_folders(tmp_path):
    for part in ("dock", "yard"):
        write(tmp_path, pairs("1", f"{part}/rgb/{{}}.png", f"{part}/ir/{{}}.png", None))
    dataset = open_dataset(write(tmp_path, {"yard/labels/1.txt": ROW}))
    assert [(sample.name, len(sample.boxes)) for sample in dataset] == [
        ("dock/1", 0),
        ("yard/1", 1),
    ]


def test_image_pairs_need_no_labels(tmp_path):
    write(tmp_path, pairs(["train/1", "val/1"], labels=None) | {"visible/val/2.png": 0})
    found = image_pairs(tmp_path)
    assert [pair.infrared for pair in found] == [
        str(tmp_path / "infrared" / split / "1.png") for split in ("train", "val")
    ]
