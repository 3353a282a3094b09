"""The owner's splits win, however they are given. Frames a and b train, c validates, d tests."""

import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.collection import Collection
from tests.data.support import ROW, coco, frame_names, left_out, pairs, write

SPLITS = {"train": "ab", "val": "c", "test": "d"}
FLAT, UNLABELLED = pairs("abcd"), pairs("abcd", labels=None)


def by_split(visible, infrared, labels, words=("train", "val", "test")):
    files = {}
    for word, names in zip(words, SPLITS.values(), strict=True):
        files |= pairs(
            names, *(place and place.replace("$", word) for place in (visible, infrared, labels))
        )
    return files


def lists(place, line="{}"):
    return {place.format(s): "\n".join(map(line.format, names)) for s, names in SPLITS.items()}


def coco_of(names):
    content = coco("", {1: "car"})
    content["images"] = [{"id": name, "file_name": f"{name}.png"} for name in names]
    content["annotations"] = [
        {"image_id": n, "category_id": 1, "bbox": [1, 1, 9, 9]} for n in names
    ]
    return content


FORMS = {
    "folders like M3FD's": by_split("vi/$/{}.png", "ir/$/{}.png", "labels/$/{}.txt"),
    "other words": by_split(
        "$/rgb/{}.png", "$/ir/{}.png", "$/labels/{}.txt", ("Training", "val2017", "test_set")
    ),
    "folders within sites": by_split(
        "rgb/dock/$/{}.png", "ir/dock/$/{}.png", "labels/dock/$/{}.txt"
    ),
    "folders below a YAML file's": by_split("x/$/{}.png", "y/$/{}.png", "z/{}.txt")
    | {"data.yaml": "visible: x\ninfrared: y\nlabels: z"},
    "lists": FLAT | lists("{}.txt", "./visible/{}.png"),
    "VOC's lists": FLAT
    | lists("ImageSets/Main/{}.txt")
    | {"ImageSets/Main/trainval.txt": "a\nb\nc"},
    "lists with more columns": FLAT
    | lists("splits/{}_list.txt", "visible\\{0}.png labels\\{0}.txt"),
    "lists in a YAML file": FLAT
    | lists("my_{}_frames.txt")
    | {
        "d.yaml": "visible: visible\ninfrared: infrared\n"
        + "".join(f"{s}: my_{s}_frames.txt\n" for s in SPLITS)
    },
    "patterns": FLAT | {"data.yaml": "train_frames: '[ab]'\nval_frames: c\ntest_frames: d*"},
    "a list that divides train": pairs(["train/a", "train/b", "train/c", "test/d"])
    | {"train.txt": "a\nb", "val.txt": "c"},
    "folders of labels": UNLABELLED | by_split(None, None, "labels/$/{}.txt"),
    "COCO files": UNLABELLED
    | {f"annotations/instances_{s}.json": coco_of(n) for s, n in SPLITS.items()},
    "other keys": by_split("x/$/{}.png", "y/$/{}.png", "z/$/{}.txt")
    | {
        "data.yaml": "labels: z\n"
        "train_rgb: x/train\ntrain_thermal: y/train\n"
        "valid: x/val\nvalid_ir: y/val\nrgb_test: x/test\nir_test: y/test"
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_they_are_kept_and_described(form, tmp_path):
    root = write(tmp_path / "test", FORMS[form])
    collection = Collection(root)
    saved = Collection(write(tmp_path, {"saved.yaml": collection.to_yaml()}) / "saved.yaml")
    for split, names in SPLITS.items():
        dataset = collection.split(split)
        assert [name[-1] for name in frame_names(dataset)] == list(names)
        assert [len(frame.labels) for frame in dataset.frames] == [1] * len(names)
        assert (left_out(dataset), dataset.held_out) == ([], False)
        assert saved.split(split).fingerprint == dataset.fingerprint
    assert collection.leftovers() == []


def test_splits_that_reuse_names_do_not_borrow_labels(tmp_path):
    write(tmp_path, pairs(["train/1", "val/1", "val/2"]) | pairs(["train/2"], labels=None))
    write(tmp_path, {"data.yaml": "labels: labels"})
    assert [len(sample.boxes) for sample in open_dataset(tmp_path, "train")] == [1, 0]


def test_one_label_file_cannot_serve_two_splits(tmp_path):
    write(tmp_path, pairs(["train/1", "val/1"], labels=None) | {"labels/1.txt": ROW})
    with pytest.raises(InputError, match=r"1\.txt: could be the labels of .*1\.png or of .*1\.png"):
        open_dataset(tmp_path)


def test_test_images_without_labels_do_not_stop_the_rest(tmp_path, caplog):
    write(tmp_path, pairs("a", "train/rgb/{}.png", "train/ir/{}.png", "train/labels/{}.txt"))
    write(tmp_path, pairs("b", "test/rgb/{}.png", "test/ir/{}.png", None))
    assert frame_names(open_dataset(tmp_path)) == ["a"]
    assert "test/rgb: has no labels" in caplog.text
    with pytest.raises(InputError, match="test/rgb: found no labels"):
        open_dataset(tmp_path, "test")


@pytest.mark.parametrize("folders", [("test1", "test2"), ("test_flight", "yard")])
def test_recordings_are_not_taken_for_splits(folders, tmp_path):
    names = [f"{folder}/1" for folder in folders]
    assert frame_names(open_dataset(write(tmp_path, pairs(names)), "train")) == names


def test_frames_in_no_list_are_counted(tmp_path):
    collection = Collection(write(tmp_path, FLAT | {"train.txt": "a\nb\nz", "val.txt": "c"}))
    assert left_out(collection.split("train")) == ["listed frame with no images"]
    collection.split("val")
    assert collection.leftovers() == [("frame in no split", str(tmp_path / "visible/d.png"))]
