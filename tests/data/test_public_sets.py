"""Copies of the public data sets that differ from the plainest download."""

import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.formats.annotation import Kind
from ivyolo.model.input_settings import Homography
from tests.data.support import BOX, ROW, coco, frame_names, left_out, voc, write

EDGES, EXTENT = (10, 8, 30, 24), [10, 8, 20, 16]


def coco_of(*file_names):
    content = coco("", {1: "person"})
    content["images"] = [{"id": n, "file_name": name} for n, name in enumerate(file_names)]
    content["annotations"] = [
        {"image_id": image["id"], "category_id": 1, "bbox": EXTENT} for image in content["images"]
    ]
    return content


def test_flirs_whole_file_wins_over_day_and_night(tmp_path):
    names = [f"F_{number}_PreviewData.jpg" for number in range(2)]
    files = {f"images_thermal_test/data/{name}": 2 for name in names}
    files |= {f"images_rgb_test/data/F_{number}_RGB.jpg": 1 for number in range(2)}
    for part, own in (("day_", names[:1]), ("", names), ("night_", names[1:])):
        files[f"meta/thermal/{part}flir_test.json"] = coco_of(*own)
    assert frame_names(open_dataset(write(tmp_path, files))) == ["F_0", "F_1"]
    (tmp_path / "meta/thermal/flir_test.json").unlink()
    with pytest.raises(InputError, match=r"day_flir_test\.json or .*night_flir_test\.json"):
        open_dataset(tmp_path)


@pytest.fixture
def adas(tmp_path):
    """A tenth of the real sizes. The last visible image has the infrared one's aspect."""
    sizes = (180, 160), (204, 153), (72, 48), (128, 102)
    files = {f"val/RGB/{n}.png": np.full((h, w), 50, np.uint8) for n, (w, h) in enumerate(sizes)}
    files |= {f"val/thermal_8_bit/{n}.png": np.zeros((51, 64), np.uint8) for n in range(4)}
    labels = coco_of(*(f"thermal_8_bit/{n}.png" for n in range(4)))
    return write(tmp_path, files | {"val/thermal_annotations.json": labels})


def test_a_homography_serves_one_size_and_the_other_frames_are_named(adas):
    dataset = open_dataset(adas, homography=[0.4, 0, -4, 0, 0.4, -6.5, 0, 0, 1])
    (sample,) = dataset
    assert (sample.name, sample.visible.min(), sample.boxes.tolist()) == ("0", 50, [BOX])
    assert dataset.homography.visible_size == (180, 160)
    assert [f"RGB/{n}.png" in item.detail for n, item in enumerate(dataset.skipped, 1)] == [
        True
    ] * 3


def test_adas_needs_a_homography_even_where_the_aspects_agree(adas):
    for number in range(3):
        (adas / f"val/RGB/{number}.png").unlink()
    with pytest.raises(InputError, match=r"do not line up.*ivyolo register"):
        open_dataset(adas)
    assert len(open_dataset(adas, cameras="infrared")) == 4


def test_the_weights_homography_serves_where_it_fits(adas, caplog):
    stored = Homography(np.diag([0.5, 0.5, 1]), (128, 102), (64, 51))
    assert frame_names(open_dataset(adas, default_homography=stored)) == ["3"]
    with pytest.raises(InputError, match="do not line up"):
        open_dataset(adas, default_homography=Homography(np.eye(3), (9, 9), (9, 9)))
    assert "for other image sizes" in caplog.text


def test_a_placement_leads_back_to_each_files_pixels(tmp_path):
    image = np.zeros((712, 840), np.uint8)
    files = {"val/valimg/1.png": image, "val/valimgr/1.png": image}
    dataset = open_dataset(write(tmp_path, files | {"val/vallabelr/1.xml": voc()}))
    placement = dataset.placement(dataset.frames[0])
    assert (placement.size, placement.labelled_camera) == ((640, 512), "infrared")
    assert (placement.from_file["infrared"] @ [200, 230, 1]).tolist() == [100, 130, 1]


KAIST_ROW = "% bbGt version=3\nperson {} 8 20 16 0 0 0 0 0 0 0\n"
KAIST_IMAGES = {
    f"images/set{n}/V000/{c}/I1.jpg": 9 for n in ("00", "06") for c in ("visible", "lwir")
}


def kaist_labels(folder, left, sets=("00", "06"), camera=""):
    return {f"{folder}/set{n}/V000/{camera}I1.txt": KAIST_ROW.format(left) for n in sets}


@pytest.mark.parametrize(
    ("files", "lefts"),
    [
        (kaist_labels("annotations-new", 1) | kaist_labels("annotations-new-sanitized", 2), [2, 2]),
        (kaist_labels("annotations", 1) | kaist_labels("sanitized_annotations", 2, ["00"]), [2, 1]),
        ({"annotations-vbb/set00/V000.vbb": "x"} | kaist_labels("annotations-xml", 1), [1, 1]),
        (
            kaist_labels("annotations_paired", 1, camera="visible/")
            | kaist_labels("annotations_paired", 2, camera="lwir/"),
            [2, 2],
        ),
    ],
    ids=["sanitized", "sanitized for training", "vbb beside", "paired"],
)
def test_which_kaist_labels_are_used(files, lefts, tmp_path):
    write(tmp_path, KAIST_IMAGES | files)
    datasets = [open_dataset(tmp_path, split) for split in ("train", "test")]
    assert [dataset[0].boxes[0, 0] - 10 for dataset in datasets] == lefts
    assert [left_out(dataset) for dataset in datasets] == [[], []]


def test_kaist_takes_a_users_lists_and_does_not_choose_among_labels(tmp_path):
    lists = {"train.txt": "set06/V000/lwir/I1.jpg", "val.txt": "set00/V000/I1"}
    write(tmp_path, KAIST_IMAGES | lists | kaist_labels("annotations_a", 1))
    assert frame_names(open_dataset(tmp_path)) == ["set00/V000/I1"]
    with pytest.raises(InputError, match=r"annotations_a or .*annotations_b"):
        open_dataset(write(tmp_path, kaist_labels("annotations_b", 1)))


HIT = "0_100_30_0_03280"
HIT_CLASSES = ["Person", "Car", "Bicycle", "OtherVehicle", "DontCare"]
HIT_LISTS = {"ImageSets/Main/test.txt": HIT, f"JPEGImages/{HIT}.jpg": 9}
ROBNDBOX = "<robndbox><cx>20</cx><cy>16</cy><w>20</w><h>16</h><angle>2.5</angle></robndbox>"


def hit_json(key, box):
    content = {
        "images": [{"id": 1, "filename": f"{HIT}.jpg"}],
        "categories": [{"id": n, "name": name} for n, name in enumerate(HIT_CLASSES)],
        key: [{"image_id": 1, "category_id": n, "bbox": box, "difficult": False} for n in (1, 4)],
    }
    return {f"test/{HIT}.jpg": 9, "annotations/test.json": content, "annotations/log.json": {}}


def hit_xml(box):
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in ("Car", "DontCare"))
    return HIT_LISTS | {f"Annotations/{HIT}.xml": f"<annotation>{objects}</annotation>"}


@pytest.mark.parametrize(
    ("files", "angle"),
    [
        (hit_xml(ROBNDBOX), 2.5),
        (HIT_LISTS | {f"Annotations/{HIT}.xml": voc(("Car", *EDGES), ("DontCare", *EDGES))}, 0),
        (hit_json("annotations", [20, 16, 20, 16, 2.5]), 2.5),
        (hit_json("annotation", EXTENT), 0),
        ({f"images/test/{HIT}.jpg": 9, f"labels/test/{HIT}.txt": f"1{ROW[1:]}4{ROW[1:]}"}, 0),
    ],
    ids=["rotate_xml", "normal_xml", "rotate_json", "normal_json", "YOLO"],
)
def test_hit_uav_in_each_form(files, angle, tmp_path):
    dataset = open_dataset(write(tmp_path, files), "test")
    (sample,) = dataset
    assert (dataset.names, dataset.rotated) == (HIT_CLASSES[:4], bool(angle))
    assert (sample.visible, sample.infrared.shape, sample.labels[0]) == (None, (64, 80), 1)
    assert sample.boxes[0].tolist() == pytest.approx([20, 16, 20, 16, angle])
    assert dataset.frames[0].annotation.kinds.tolist() == [Kind.OBJECT, Kind.DONT_CARE]


def test_the_real_hit_uav(real_data):
    splits = [open_dataset(real_data / "hit_uav", split) for split in ("train", "val", "test")]
    assert [len(dataset) for dataset in splits] == [12, 4, 4]
    sample = splits[0].subset(HIT)[0]
    assert sample.boxes[0].tolist() == pytest.approx([215.984, 120.9863, 32.276, 15.9103, 2.589049])
