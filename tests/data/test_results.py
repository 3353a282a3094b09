"""Result files: what is read from them, and that what we write reads back."""

import json

import numpy as np
import pytest

from ivyolo import InputError, evaluate
from tests.data.support import voc, write
from tests.evaluation.support import coco_problem, rotated_problem

CAR, PERSON = [8, 8, 16, 16], [48, 32, 16, 24]


def dota_row(image, box, score=0.9):
    x, y, w, h = box
    return f"{image} {score} {x} {y} {x + w} {y} {x + w} {y + h} {x} {y + h}\n"


def entry(image, number, box, **more):
    return {"image_id": image, "category_id": number, "bbox": box, "score": 0.9, **more}


def scored(folder, results, data="data", **options):
    return evaluate(data=folder / data, detections=folder / results, **options)


@pytest.fixture
def yolo(tmp_path):
    """One pair with a person and a car. The third class has no object."""
    labels = "0 0.7 0.6875 0.2 0.375\n1 0.2 0.25 0.2 0.25\n"
    files = {"visible/00001.png": 1, "infrared/00001.png": 1, "labels/00001.txt": labels}
    write(tmp_path / "data", files | {"classes.txt": "person\ncar\nbicycle\n"})
    return tmp_path


@pytest.fixture
def numeric_names(tmp_path):
    """COCO labels in which each image's id is another image's name."""
    labels = {
        "images": [{"id": 1, "file_name": "2.png"}, {"id": 2, "file_name": "1.png"}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [entry(1, 1, CAR), entry(2, 1, PERSON)],
    }
    return write(tmp_path, {"l.json": labels})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.json", [entry(1, 1, CAR), entry(2, 1, PERSON)]),
        ("r.json", [entry(1.0, "1", CAR), entry(2.0, "1", PERSON)]),
        ("r.json", [entry("2", 1, CAR), entry("1", 1, PERSON)]),
        ("r.json", [entry(2, 1, CAR), entry(1, 1, PERSON)]),
        ("r.json", [entry(2, 1, CAR, file_name="2.png"), entry(1, 1, PERSON, file_name="1.png")]),
        ("Task1_car.txt", dota_row(2, CAR) + dota_row(1, PERSON)),
        ("r.txt", "1,8,8,16,16,0.9\n2,48,32,16,24,0.9"),
    ],
)
def test_ids_and_numeric_names_are_kept_apart(numeric_names, name, content):
    write(numeric_names, {name: content})
    formats = ["coco", "dota", "kaist"]
    scores = scored(numeric_names, name, "l.json", out=numeric_names / "out", save=formats)
    assert scores["mAP50-95"] == 100
    for saved in ("detections.json", "dota", "detections.txt"):
        again = scored(numeric_names, f"out/{saved}", "l.json")
        assert (again["mAP50-95"], again.notes) == (100, [])


@pytest.mark.parametrize("protocol", ["coco", "dota", "probiou"])
@pytest.mark.parametrize("problem", [lambda: coco_problem(1, 8, whole=False), rotated_problem])
def test_saved_results_score_the_same(tmp_path, problem, protocol):
    labels, results = problem()
    write(tmp_path, {"l.json": labels, "r.json": results})
    scores = scored(tmp_path, "r.json", "l.json", protocol=protocol)
    scored(tmp_path, "r.json", "l.json", out=tmp_path / "out", save=["coco", "dota"])
    for saved in ("detections.json", "dota"):
        again = scored(tmp_path, f"out/{saved}", "l.json", protocol=protocol)
        assert again.summary == pytest.approx(scores.summary, abs=1e-6)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("every_class", [False, True])
def test_classes_may_count_from_0_or_from_1(yolo, first, every_class):
    results = [entry(1, first, PERSON), entry(1, first + 1, CAR)]
    results += [entry(1, first + 2, CAR, score=0.002)] * every_class
    scores = scored(write(yolo, {"r.json": results}), "r.json")
    assert scores["mAP50-95"] == 100
    could_be_either = first == 1 and not every_class
    assert any("counting from 1" in note for note in scores.notes) == could_be_either


def test_rotated_and_upright_entries_may_be_mixed(tmp_path):
    tilted = {"image_id": 1, "category_id": 1, "rbox": [50, 50, 40, 6, 0.8], "score": 0.5}
    entries = [entry(1, 1, CAR), tilted | {"bbox": [34, 34, 32, 32]}]
    labels = {"images": [{"id": 1}], "categories": [{"id": 1, "name": "a"}], "annotations": entries}
    write(tmp_path, {"l.json": labels, "r.json": entries})
    assert scored(tmp_path, "r.json", "l.json")["mAP50-95"] == 100


def test_a_whole_coco_file_is_read_by_its_own_names(yolo):
    results = {
        "images": [{"id": 9, "file_name": "00001.png"}],
        "categories": [{"id": 0, "name": "Car"}, {"id": 1, "name": "person"}],
        "annotations": [entry(9, 0, CAR, attributes={"occluded": False}), entry(9, 1, PERSON)],
    }
    assert scored(write(yolo, {"r.json": results}), "r.json")["mAP50-95"] == 100


def test_unknown_classes_and_images_are_counted(yolo, caplog):
    results = {
        "r/Task1_car.txt": dota_row("00001", CAR) + dota_row("other", CAR) * 3,
        "r/Task1_person.txt": dota_row("00001", PERSON),
        "r/Task1_cow.txt": dota_row("00001", CAR) * 2,
    }
    scores = scored(write(yolo, results), "r")
    assert scores["mAP50-95"] == 100
    images, classes = scores.notes
    assert "3 detections were left out" in images
    assert "(other)" in images
    assert "2 detections were left out, as the data set has no class cow" in classes
    assert images in caplog.text


def test_an_empty_file_is_not_just_a_zero(yolo):
    missing, empty = scored(write(yolo, {"Task1_car.txt": ""}), "Task1_car.txt").notes
    assert "has no file for person" in missing
    assert empty.endswith("holds no detections")


def test_two_images_for_one_frame_are_named(yolo):
    write(yolo, {"r.json": [entry("day/00001", 0, PERSON), entry("night/00001", 0, CAR)]})
    assert "both day/00001 and night/00001" in scored(yolo, "r.json").notes[0]


def test_the_iou_of_nms_is_not_taken_for_that_of_matching(yolo):
    with pytest.raises(InputError, match="do nothing to a result file"):
        scored(yolo, "r.json", iou=0.75)


def test_results_in_fractions_are_not_just_a_zero(yolo):
    write(yolo, {"r.json": [entry(1, 0, [0.6, 0.5, 0.2, 0.375])]})
    assert "No detection matches a label" in scored(yolo, "r.json").notes[-1]


@pytest.mark.parametrize(("margin", "name"), [(100, "freight_car"), (0, "feright_car")])
def test_dronevehicle_results_with_or_without_the_margin(tmp_path, margin, name):
    image = np.zeros((712, 840), np.uint8)
    files = {
        "data/val/valimg/1.png": image,
        "data/val/valimgr/1.png": image,
        "data/val/vallabelr/1.xml": voc(("feright car", 200, 200, 260, 230), size=(840, 712)),
        f"r/Task1_{name}.txt": dota_row(1, [100 + margin, 100 + margin, 60, 30]),
    }
    scores = scored(write(tmp_path, files), "r", out=tmp_path / "out", save=["coco"])
    assert scores["mAP50-95"] == 100
    assert ("cutting off the margin" in scores.notes[0]) == (margin == 0)
    (saved,) = json.loads((tmp_path / "out/detections.json").read_text())
    assert saved["bbox"] == [200, 200, 60, 30]
    assert scored(tmp_path, "r", pixels="cropped")["mAP50"] == 100 - margin


@pytest.mark.parametrize("scale", [1, 2])
def test_results_in_either_cameras_pixels(yolo, scale):
    boxes = [[scale * value for value in box] for box in (PERSON, CAR)]
    files = {
        "data/visible/00001.png": np.zeros((128, 160), np.uint8),
        "r.json": [entry(1, number, box) for number, box in enumerate(boxes)],
    }
    scores = scored(write(yolo, files), "r.json")
    assert scores["mAP50-95"] == 100
    assert ("visible" if scale == 2 else "infrared") + " images' pixels" in scores.notes[0]


@pytest.mark.parametrize(
    ("data", "results", "protocol", "expected"),
    [
        ("dronevehicle_results/data", "dronevehicle_results/as_labelled", "dota", 100),
        ("dronevehicle_results/data", "dronevehicle_results/cropped", "dota", 100),
        ("dronevehicle_results/data", "dronevehicle_results/cropped_feright", "dota", 100),
        ("ultralytics_json/data", "ultralytics_json/predictions.json", "coco", 100),
        ("ultralytics_json/data", "ultralytics_json/predictions_all_classes.json", "coco", 100),
        ("probiou_recall/labelTxt", "probiou_recall/det", "probiou", 79.5),
    ],
)
def test_files_as_users_bring_them(real_data, data, results, protocol, expected):
    scores = scored(real_data / "user_files", results, data, protocol=protocol)
    assert scores["mAP50"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.json", [entry("x", 3, CAR)], "detection 1: image x"),
        ("r.json", [entry("f0", 3, CAR), entry(999, 3, CAR)], "detection 2: image 999"),
        ("r.json", [entry("f0", 40, CAR)], "category_id 40"),
        ("r.json", [entry("f0", 3, [1] * 3)], "bbox must be 4"),
        ("r.json", [entry("f0", 3, [9, 9, -1, 1])], "negative width"),
        ("r.json", [entry("f0", 3, CAR, score=None)], "detection 1: a number is missing"),
        ("r.json", [{"image_id": "f0", "category_id": 3, "bbox": CAR}], "lacks 'score'"),
        ("r.json", [{"bbox": CAR}], "not a COCO result file"),
        ("r.json", "[1,\n", "line 2: not valid JSON"),
        ("r.jsonl", "\n{}", "line 2: not a line that `predict` writes"),
        ("r.txt", "1,1,1,1,1,1", "which name no class, but the data set has 4"),
        ("Task1_cow.txt", "", "no name in common"),
        ("Task1_class 3.txt", "f0 1 2", "line 1: 3 fields"),
    ],
)
def test_a_bad_result_file_is_named(tmp_path, name, content, message):
    write(tmp_path, {"l.json": coco_problem(0, images=3)[0], name: content})
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        scored(tmp_path, name, "l.json")


def test_kaist_numbers_images_from_1(numeric_names):
    write(numeric_names, {"r.txt": "1,1,1,1,1,1\n0,1,1,1,1,1"})
    with pytest.raises(InputError, match="line 2: image 0 is not from 1 to 2"):
        scored(numeric_names, "r.txt", "l.json")


def test_kaist_files_of_a_subset_keep_the_numbers_of_the_split(numeric_names):
    write(numeric_names, {"r.json": [entry(1, 1, CAR), entry(2, 1, PERSON)]})
    scored(numeric_names, "r.json", "l.json", subset="1", out=numeric_names / "o", save=["kaist"])
    assert (numeric_names / "o/detections.txt").read_text().startswith("2,48.0")


def test_any_name_is_safe_in_a_result_file(tmp_path):
    names = ["$\\oops{ ../a", "行人", "车" * 100 + "甲", "车" * 100 + "乙", "100%25", "a\nb"]
    results = [entry(1, number, [20 * number, 0, 9, 9]) for number in range(len(names))]
    labels = {
        "images": [{"id": 1, "file_name": "#a b;c%20.png"}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": results,
    }
    write(tmp_path, {"l.json": labels, "r.json": results})
    scores = scored(tmp_path, "r.json", "l.json", out=tmp_path / "out", save=["coco", "dota"])
    assert scores["mAP50"] == 100
    assert len(list((tmp_path / "out/dota").iterdir())) == len(names)
    assert (tmp_path / "out/dota/Task1_行人.txt").exists()
    for saved in ("detections.json", "dota"):
        assert scored(tmp_path, f"out/{saved}", "l.json") == scores
    with pytest.raises(InputError, match="already in use"):
        scored(tmp_path, "r.json", "l.json", out=tmp_path / "out")
