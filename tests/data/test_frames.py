"""Labels checked against each other and against their images, and the classes that they get."""

import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.formats.annotation import Kind
from tests.data.support import BOX, ROW, coco, frame_names, left_out, pairs, voc, write

EDGES = 10, 8, 30, 24


def open_with(root, files, **options):
    return open_dataset(write(root, pairs("a", labels=None) | files), **options)


def test_repeated_labels_count_once(tmp_path):
    polygon = 10, 8, 30, 8, 30, 24, 10, 24
    again = ("Car", *EDGES), ("car", *polygon[4:], *polygon[:4])
    labels = voc(("car", *EDGES), *again, ("van", *EDGES), ("car", 10, 8, 30, 25))
    files = pairs("b", labels=None) | {"labels/a.xml": labels, "labels/b.xml": voc(("car", *EDGES))}
    dataset = open_with(tmp_path, files)
    assert [sample.labels.tolist() for sample in dataset] == [[0, 1, 0], [0]]
    assert left_out(dataset) == ["repeated label"] * 2
    assert dataset.skipped[0].detail.endswith("a.xml, object 2: Car")


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("a.txt", f"{ROW}0 1.125 .5 .5 .5\n0 3.5 .5 .1 .1\n0 .5 .5 0 .1"),
        ("a.xml", voc(("0", *EDGES), ("0", 70, 16, 110, 48), ("0", 80, 1, 90, 9), ("0", *[9] * 8))),
    ],
)
def test_a_box_may_overhang_but_one_outside_or_empty_is_counted(name, labels, tmp_path):
    dataset = open_with(tmp_path, {f"labels/{name}": labels, "data.yaml": "rotated: false"})
    assert dataset[0].boxes.tolist() == [BOX, [90, 32, 40, 32, 0]]
    assert left_out(dataset) == ["label with no area", "label outside its image"]


def test_a_polygon_that_crosses_itself_has_an_area(tmp_path):
    dataset = open_with(tmp_path, {"labels/a.txt": "10 8 30 24 30 8 10 24 car 0"})
    assert dataset[0].boxes[0, 2:4].prod() == pytest.approx(320)


def test_labels_of_resized_images_are_scaled_and_reported(tmp_path, caplog):
    """Frame a fits either size. Frame b shows which is meant."""
    files = {"labels/a.xml": voc(("car", 20, 16, 60, 48), size=(160, 128))}
    files["labels/b.xml"] = voc(("car", 100, 80, 140, 120), size=(160, 128))
    dataset = open_with(tmp_path, pairs("b", labels=None) | files)
    assert [sample.boxes.tolist() for sample in dataset] == [[BOX], [[60, 50, 20, 20, 0]]]
    assert "a.xml and 1 more: the labels are for 160x128, but the image is 80x64" in caplog.text
    assert "outside the image" in dataset.notes[0]


def test_a_stale_size_is_reported_and_an_empty_one_is_not(tmp_path):
    dataset = open_with(tmp_path, {"labels/a.xml": voc(("car", *EDGES), size=(10, 8))})
    assert (dataset[0].boxes.tolist(), len(dataset.notes)) == ([BOX], 1)
    dataset = open_with(tmp_path, {"labels/a.xml": voc(("car", *EDGES), size=(0, 0))})
    assert (dataset[0].boxes.tolist(), len(dataset.notes)) == ([BOX], 0)


def test_labels_that_fit_both_sizes_need_a_decision(tmp_path):
    files = {"labels/a.xml": voc(("car", *EDGES), size=(160, 128))}
    with pytest.raises(InputError, match=r"a\.xml: .*160x128.*80x64.*size: scale.*size: ignore"):
        open_with(tmp_path, files)
    assert open_with(tmp_path, {"data.yaml": "stated_size: ignore"})[0].boxes.tolist() == [BOX]
    scaled = open_with(tmp_path, {"data.yaml": "stated_size: scale"})
    assert scaled[0].boxes.tolist() == [[10, 8, 10, 8, 0]]


@pytest.mark.parametrize("edges", [(600, 400, 620, 420), (700, 500, 720, 520)])
def test_cropped_dronevehicle_images_may_have_either_labels(edges, tmp_path):
    image = np.zeros((512, 640), np.uint8)
    files = {"val/valimg/1.png": image, "val/valimgr/1.png": image}
    write(tmp_path, files | {"val/vallabelr/1.xml": voc(("car", *edges), size=(840, 712))})
    assert open_dataset(tmp_path)[0].boxes.tolist() == [[610, 410, 20, 20, 0]]


@pytest.mark.parametrize(
    "files", [{"classes.txt": "#1\r\n\r\nC#\r\n"}, {"data.yaml": "names: ['#1', C#]"}]
)
def test_a_class_may_begin_with_a_hash(files, tmp_path):
    dataset = open_with(tmp_path, files | {"labels/a.txt": "1" + ROW[1:]})
    assert (dataset.names, dataset[0].labels.tolist()) == (["#1", "C#"], [1])


def test_dota_classes_and_listed_frames_may_too(tmp_path):
    files = pairs(["#2"], labels=None) | {"labels/#2.txt": "10 8 30 8 30 24 10 24 #1 0"}
    dataset = open_with(tmp_path, files | {"val.txt": "# by day\n#2.png"})
    assert (dataset.names, frame_names(dataset), left_out(dataset)) == (["#1"], ["#2"], [])


def test_a_class_is_one_however_its_letters_are_encoded(tmp_path):
    rows = "1,1,9,1,9,9,1,9,v\u00e9lo cargo,0\n2,1,9,1,9,9,2,9,Ve\u0301lo_cargo,0"
    assert open_with(tmp_path, {"labels/a.txt": rows})[0].labels.tolist() == [0, 0]


def test_classes_are_merged_ignored_and_dropped_by_name(tmp_path):
    keys = "names: [dog, Dont Care, lorry, car, truck]\naliases: {lorry: truck}\ndrop: [dog]\n"
    rows = "".join(f"{n} .{n + 1} .5 .1 .1\n" for n in range(5))
    dataset = open_with(tmp_path, {"data.yaml": keys + "ignore: dont_care", "labels/a.txt": rows})
    assert (dataset.names, dataset[0].labels[1:].tolist()) == (["truck", "car"], [0, 1, 0])
    assert dataset.frames[0].annotation.kinds.tolist() == [Kind.DONT_CARE, 0, 0, 0]
    assert dataset.category_ids == {"0": -1, "1": -1, "2": 0, "3": 1, "4": 0}
    assert left_out(dataset) == ["label of an unused class"]


def test_each_split_keeps_its_own_category_ids_and_all_share_the_kind_of_box(tmp_path):
    train = coco("a.png", {1: "car", 2: "van"}, (1, [10, 8, 20, 16]))
    train["annotations"][0]["attributes"] = {"rotation": 30}
    val = coco("b.png", {1: "van", 2: "Car"}, (1, [10, 8, 20, 16]))
    files = pairs("b", labels=None) | {"train.json": train, "val.json": val}
    dataset = open_with(tmp_path, files)
    assert (dataset.names, dataset.category_ids) == (["car", "van"], {"1": 1, "2": 0})
    assert (dataset[0].labels.tolist(), dataset.rotated) == ([1], True)


def test_frames_of_one_name_from_two_folders_are_told_apart(tmp_path):
    for part in ("day", "night"):
        write(
            tmp_path,
            pairs("1", f"{part}/rgb/{{}}.png", f"{part}/ir/{{}}.png", f"{part}/labels/{{}}.txt"),
        )
    dataset = open_dataset(write(tmp_path, {"data.yaml": "val: [day/rgb, night/rgb]"}))
    assert frame_names(dataset) == ["day/rgb/1", "night/rgb/1"]
