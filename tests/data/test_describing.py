"""From a folder or a YAML file to one description: choices, ambiguity, and one camera."""

import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.collection import Collection
from tests.data.support import BOX, ROW, coco, frame_names, left_out, pairs, voc, write

PAIR = pairs("a")
COCO = coco("a.png", {1: "car"}, (1, [10, 8, 20, 16]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (PAIR | {"annotations/all.json": COCO}, r"labels could be .*labels or .*all\.json"),
        (PAIR | {"infrared/a.txt": ROW}, "labels could be .*labels or .*infrared"),
        (PAIR | {"Annotations/a.xml": voc()}, "labels could be .*labels or .*Annotations"),
        (pairs("a", labels=None) | {"day.json": COCO, "v2.json": COCO}, r"day\.json or .*v2\.json"),
        (PAIR | pairs("a", "images/{}.png", "image/{}.png"), "could be .*images or .*visible"),
        (pairs(["train_day/a", "train_night/a", "val/a"]), "could be .*train_day or .*train_night"),
        (PAIR | {"train.txt": "a", "splits/train.txt": "b"}, "the train frames could be"),
        (PAIR | {"classes.txt": "car", "labels/classes.txt": "van"}, "list of classes could be"),
        (PAIR | {"classes.txt": "# cars\ncar"}, "line 1: could be a comment or a class"),
        (pairs("a", infrared="flir/{}.png"), "flir has images of the same names"),
        (PAIR | pairs("b", labels=None) | {"labels/b.xml": voc(("car", 1, 1, 9, 9))}, "names them"),
        (PAIR | {"data.yaml": "names:\n- #1\n- car"}, "class 0 has no name"),
        (PAIR | {"data.yaml": "names: [a]\nnames: [b]"}, "line 2: names is given twice"),
        (PAIR | {"data.yaml": "label_from: visible"}, "did you mean labels_from"),
        (PAIR | {"data.yaml": "train: infrared\ntrain2: visible"}, "train is for the visible"),
        (PAIR | {"data.yaml": "visible: visible\ninfrared: visible"}, "given for both cameras"),
        (PAIR | {"data.yaml": "- car"}, "not a data set's YAML file"),
        (PAIR | {"data.yaml": "margin: 100"}, "margin must be like"),
        ({f"{form}/JPEGImages/a.png": 0 for form in "xy"}, "name x or y"),
    ],
)
def test_two_readings_are_an_error_that_names_both(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_dataset(write(tmp_path, files))


@pytest.mark.parametrize(
    ("keys", "name"),
    [("labels: annotations/all.json", "car"), ("format: coco", "car"), ("train: visible", "0")],
)
def test_a_yaml_file_decides_even_without_names(keys, name, tmp_path):
    write(tmp_path, PAIR | {"annotations/all.json": COCO, "data.yaml": keys})
    assert open_dataset(tmp_path).names == [name]


def test_what_is_not_used_is_named(tmp_path, caplog):
    files = pairs(["train/a", "train_old/a", "val/b"])
    files |= {"data.yaml": "author: me", "cameras.yaml": "homography: [1, 0, 5, 0, 1, 0, 0, 0, 1]"}
    dataset = open_dataset(write(tmp_path, files), "train")
    assert (len(dataset), dataset.homography) == (1, None)
    assert all(word in caplog.text for word in ("author", "cameras.yaml", "visible/train_old"))


@pytest.mark.parametrize("name", ["a", "val/a"])
@pytest.mark.parametrize("stray", ["train_run", "test_results", "vis_results", "runs/train"])
def test_other_pictures_in_the_folder_do_not_disturb(name, stray, tmp_path):
    write(tmp_path, pairs([name]) | {f"{stray}/batch.jpg": 0})
    assert frame_names(open_dataset(tmp_path, "all")) == ["a"]


def test_a_partners_folder_may_have_a_longer_name(tmp_path):
    write(tmp_path, pairs(["val/a"], "rgb/{}.png", "thermal_8_bit/{}.png"))
    assert open_dataset(tmp_path).cameras == "both"


def test_a_users_folders_are_not_taken_for_llvip(tmp_path):
    files = pairs(["test/a", "test/b"], labels=None) | {
        "Annotations/a.xml": voc(("car", 1, 1, 9, 9))
    }
    assert [len(sample.boxes) for sample in open_dataset(write(tmp_path, files))] == [1, 0]


def test_labels_outside_the_data_set_are_not_taken(tmp_path):
    write(tmp_path, pairs("a", "mine/rgb/{}.png", "mine/ir/{}.png"))
    with pytest.raises(InputError, match="found no labels"):
        open_dataset(tmp_path / "mine")


def test_a_saved_description_can_be_edited(tmp_path):
    write(tmp_path / "data", PAIR | {"classes.txt": "no\n#1\n1.0"})
    text = Collection(tmp_path / "data", "1 0 5 0 1 0 0 0 1").to_yaml()
    write(
        tmp_path,
        {"mine.yaml": text.replace("rotated: false", "rotated: true") + "labels_from: rgb"},
    )
    dataset = open_dataset(tmp_path / "mine.yaml")
    assert (dataset.names, dataset.rotated) == (["no", "#1", "1.0"], True)
    assert dataset.homography.visible_size == (80, 64)
    assert dataset[0].boxes.tolist() == [[25, 16, 20, 16, 0]]


@pytest.mark.parametrize("key", ["homography: cameras.yaml", ""])
def test_what_register_writes_may_be_named_or_pasted(key, tmp_path):
    written = "homography: [[1, 0, 5], [0, 1, 0], [0, 0, 1]]\nvisible_size: [40, 32]\n"
    write(tmp_path, PAIR | {"cameras.yaml": written, "data.yaml": key or written})
    with pytest.raises(InputError, match="the homography is for 40x32"):
        open_dataset(tmp_path)


ONE_CAMERA = {
    "YOLO": pairs(["val/a"], "images/{}.png", None),
    "flat": pairs("a", "{}.png", None, "{}.txt"),
    "Roboflow": pairs("a", "valid/images/{}.png", None, "valid/labels/{}.txt")
    | {"data.yaml": "val: ../valid/images\ntest: ../test/images\nnames: [car]"},
    "Roboflow's COCO": {"valid/a.png": 99, "valid/_annotations.coco.json": COCO},
    "CVAT's YOLO": pairs("a", "obj_train_data/{}.png", None, "obj_train_data/{}.txt")
    | {
        "train.txt": "data/obj_train_data/a.png",
        "obj.names": "car",
        "data.yaml": "train: train.txt",
    },
    "VOC": {"JPEGImages/a.png": 99, "Annotations/a.xml": voc(("car", 10, 8, 30, 24))},
}


@pytest.mark.parametrize("camera", ["visible", "infrared"])
@pytest.mark.parametrize("form", ONE_CAMERA)
def test_one_cameras_data_opens_once_the_camera_is_named(form, camera, tmp_path):
    root = write(tmp_path / "data", ONE_CAMERA[form])
    with pytest.raises(InputError, match="--cameras visible or --cameras infrared"):
        open_dataset(root)
    write(tmp_path, {"saved.yaml": Collection(root, cameras=camera).to_yaml()})
    for dataset in (open_dataset(root, cameras=camera), open_dataset(tmp_path / "saved.yaml")):
        (sample,) = dataset
        absent = [name for name in ("visible", "infrared") if getattr(sample, name) is None]
        assert (dataset.cameras, len(absent), sample.boxes.tolist()) == (camera, 1, [BOX])
        assert camera not in absent


def test_a_folders_name_tells_its_camera(tmp_path):
    write(tmp_path, pairs("a", None, "thermal/{}.png"))
    assert open_dataset(tmp_path).cameras == "infrared"
    for cameras in ("both", "visible"):
        with pytest.raises(InputError, match=r"only infrared images.*--cameras infrared"):
            open_dataset(tmp_path, cameras=cameras)


def test_one_camera_of_pairs_needs_no_partner_unless_the_labels_are_on_it(tmp_path):
    write(tmp_path, PAIR | pairs("b", None) | pairs("c", infrared=None))
    dataset = open_dataset(tmp_path, cameras="infrared")
    assert (frame_names(dataset), left_out(dataset)) == (["a", "b"], ["no infrared partner"])
    assert all(sample.visible is None for sample in dataset)

    write(tmp_path, {"data.yaml": "labels_from: visible\nhomography: 1 0 5 0 1 0 0 0 1"})
    (sample,) = open_dataset(tmp_path, cameras="infrared")
    assert (sample.visible, sample.boxes.tolist()) == (None, [[25, 16, 20, 16, 0]])


def test_thermal_levels_reach_the_samples(tmp_path):
    raw = np.full((64, 80), 7500, np.uint16)
    write(tmp_path, PAIR | {"infrared/a.png": raw})
    (sample,) = open_dataset(tmp_path, thermal={"range": (7000, 9500), "black_hot": True})
    assert (sample.infrared == 255 - 51).all()
