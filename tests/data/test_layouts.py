"""Every layout holds the same frame: levels 10 and 200, and one box."""

import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.collection import Collection
from tests.data.support import coco, voc, write

BOX, YOLO, EDGES = [20, 16, 20, 16, 0], "0 0.25 0.25 0.25 0.25\n", (10, 8, 30, 24)
EXTENT = [10, 8, 20, 16]
POLYGON = 10, 8, 30, 8, 30, 24, 10, 24
KAIST = "% bbGt version=3\nperson 10 8 20 16 0 0 0 0 0 0 0\n"
ADAS = coco(
    "thermal_8_bit/F_1.jpeg",
    {1: "person", 17: "dog", 5: "airplane"},
    (1, [10, 8, 20, 16]),
    (17, [1, 1, 2, 2]),
)

# visible, infrared, the other files, the class, whether rotated
LAYOUTS = {
    "DroneVehicle": (
        "val/valimg/1.jpg",
        "val/valimgr/1.jpg",
        {
            "val/vallabelr/1.xml": voc(("feright_car", *POLYGON), ("*", *EDGES), ("car",)),
            "val/vallabel/1.xml": voc(),
        },
        "freight car",
        True,
    ),
    "FLIR aligned": (
        "JPEGImages/F_1_RGB.jpg",
        "JPEGImages/F_1_PreviewData.jpeg",
        {
            "JPEGImages/F_1_mask.jpg": 0,
            "Annotations/F_1_PreviewData.xml": voc(("dog", *EDGES), ("bicycle", *EDGES)),
            "align_validation.txt": "F_1_PreviewData\r\n",
            "align_train.txt": "F_9_PreviewData",
        },
        "bicycle",
        False,
    ),
    "FLIR ADAS": (
        "val/RGB/F_1.jpg",
        "val/thermal_8_bit/F_1.jpeg",
        {"val/thermal_annotations.json": ADAS},
        "person",
        False,
    ),
    "KAIST": (
        "images/set06/V000/visible/I1.jpg",
        "images/set06/V000/lwir/I1.jpg",
        {"annotations/set06_V000_I1.txt": KAIST},
        "person",
        False,
    ),
    "KAIST nested": (
        "images/set06/V000/visible/I1.jpg",
        "images/set06/V000/lwir/I1.jpg",
        {
            "annotations-xml/set06/V000/I1.xml": "<a><object><name>person</name><bndbox>"
            "<x>10</x><y>8</y><w>20</w><h>16</h></bndbox></object></a>"
        },
        "person",
        False,
    ),
    "LLVIP": (
        "visible/test/1.jpg",
        "infrared/test/1.jpg",
        {"Annotations/1.xml": voc(("person", *EDGES))},
        "person",
        False,
    ),
    "M3FD": ("Vis/1.png", "Ir/1.png", {"Annotation/1.xml": voc(("Lamp", *EDGES))}, "Lamp", False),
    "M3FD lists": (
        "vi/1.png",
        "ir/1.png",
        {"labels/1.txt": YOLO, "meta/val.txt": "1.png"},
        "0",
        False,
    ),
    "VEDAI": (
        "Vehicules512/1_co.png",
        "Vehicules512/1_ir.png",
        {"Annotations512/1.txt": "20 16 0 23 1 0 10 30 30 10 8 8 24 24\n9 9 1 1 0"},
        "boat",
        True,
    ),
    "SMOD": (
        "day/1_rgb.png",
        "day/1_tir.png",
        {"anno/new_test_annotations_rgb.json": coco("day/1_rgb.png", {1: "car"}, (1, EXTENT))},
        "car",
        False,
    ),
    "RGBT-Tiny": (
        "images/DJI_1/00/1.png",
        "images/DJI_1/01/1.png",
        {
            "annotations_coco/instances_00_test2017.json": coco("DJI_1/00/1.png", {1: "car"}),
            "annotations_coco/instances_01_test2017.json": coco(
                "DJI_1/01/1.png", {1: "car"}, (1, EXTENT)
            ),
        },
        "car",
        False,
    ),
    "two Roboflow exports": (
        "rgb/valid/images/1_jpg.rf.0a1b.png",
        "ir/valid/images/1_jpg.rf.f9e8.png",
        {
            "rgb/valid/labels/1_jpg.rf.0a1b.txt": "",
            "ir/valid/labels/1_jpg.rf.f9e8.txt": YOLO,
            "ir/data.yaml": "train: ../train/images\nnames: [car]",
        },
        "car",
        False,
    ),
    "cameras first": (
        "visible/val/1.png",
        "infrared/val/1.png",
        {"labels/val/1.txt": YOLO, "labels/classes.txt": "cat\n"},
        "cat",
        False,
    ),
    "beside the images": (
        "visible/val/1.png",
        "infrared/val/1.png",
        {"visible/val/1.txt": YOLO},
        "0",
        False,
    ),
    "split first": (
        "valid/visible/images/1.png",
        "valid/infrared/images/1.png",
        {"valid/visible/labels/1.txt": YOLO},
        "0",
        False,
    ),
    "images first": (
        "images/visible/val/1.png",
        "images/infrared/val/1.png",
        {"labels/visible/val/1.txt": YOLO},
        "0",
        False,
    ),
    "image": ("images/val/1.png", "image/val/1.png", {"labels/val/1.txt": YOLO}, "0", False),
    "imagesIR": ("images/val/1.png", "imagesIR/val/1.png", {"labels/val/1.txt": YOLO}, "0", False),
    "vis_val": (
        "images/vis_val/1.png",
        "images/Ir_val/1.png",
        {"labels/vis_val/1.txt": YOLO},
        "0",
        False,
    ),
    "both labelled": (
        "rgb/images/1.png",
        "ir/images/1.png",
        {"rgb/labels/1.txt": "", "ir/labels/1.txt": YOLO},
        "0",
        False,
    ),
    "COCO": (
        "rgb/val/1.png",
        "thermal/val/1.png",
        {
            "annotations/instances_val.json": coco("1.png", {9: "cat"}, (9, [10, 8, 20, 16])),
            "annotations/instances_train.json": "{}",
        },
        "cat",
        False,
    ),
    "DOTA": (
        "val/rgb/1.png",
        "val/ir/1.png",
        {"val/labelTxt/1.txt": "gsd:0.1\n10 8 30 8 30 24 10 24 small-car 0"},
        "small-car",
        True,
    ),
    "endings": (
        "visible/a_rgb.png",
        "infrared/a_ir.tif",
        {"labels/a.txt": "0 .125 .125 .375 .125 .375 .375 .125 .375"},
        "0",
        True,
    ),
    "YAML, val as test": (
        "visible/test/1.png",
        "infrared/test/1.png",
        {
            "labels/test/1.txt": YOLO,
            "d.yaml": "path: /gone\ntrain: visible/test\nval: visible/test\n"
            "names: {0: no}\ndownload: exit()",
        },
        "no",
        False,
    ),
    "YAML, val2": (
        "images/a/1.png",
        "images/b/1.png",
        {"labels/a/1.txt": YOLO, "d.yaml": "val: images\\a\nval2: images/b\nnames: [cat]"},
        "cat",
        False,
    ),
    "YAML, all stated": (
        "x/1.png",
        "y/1.png",
        {
            "z/1.txt": YOLO,
            "d.yml": "visible: x\ninfrared: y\nlabels: z\nrotated: true\nnames: [cat]",
        },
        "cat",
        True,
    ),
    "YAML, a list": (
        "visible/1.png",
        "infrared/1.png",
        {
            "labels/1.txt": YOLO,
            "visible/2.png": 0,
            "infrared/2.png": 0,
            "v.txt": "./visible/1.png\n",
            "d.yaml": "val: v.txt\nnames: [cat]",
        },
        "cat",
        False,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_opens_as_it_lies_and_from_its_description(layout, tmp_path):
    visible, infrared, others, name, rotated = LAYOUTS[layout]
    root = write(tmp_path / "my [data] é", {visible: 10, infrared: 200, **others})
    before = sorted(root.rglob("*"))
    pairs = open_dataset(root)
    (sample,) = pairs
    assert (sample.visible == 10).all()
    assert (sample.infrared == 200).all()
    assert (sample.visible.shape, sample.infrared.shape) == ((64, 80, 3), (64, 80))
    assert sample.boxes.tolist() == [BOX]
    assert ([pairs.names[label] for label in sample.labels], pairs.rotated) == ([name], rotated)
    assert sorted(root.rglob("*")) == before

    description = Collection(root).to_yaml()
    saved = write(tmp_path, {"saved.yaml": description}) / "saved.yaml"
    assert open_dataset(saved).change_since(pairs.record()) is None
    assert Collection(saved).to_yaml() == description


def test_dronevehicles_margin_is_cut_and_a_crossing_box_keeps_its_angle(tmp_path):
    image = np.pad(np.full((512, 640), 50, np.uint8), 100, constant_values=255)
    diamond = voc(("truvk", 100, 190, 120, 210, 110, 220, 90, 200))
    files = {"val/valimg/1.png": image, "val/valimgr/1.png": image, "val/vallabelr/1.xml": diamond}
    write(tmp_path, files | {"val/vallabel/1.xml": voc()})
    (sample,) = open_dataset(tmp_path)
    assert sample.infrared.shape == (512, 640)
    assert sample.visible.max() == 50
    assert sample.boxes[0].tolist() == pytest.approx([5, 105, 800**0.5, 200**0.5, np.pi / 4])
    write(tmp_path, {"other.yaml": "labels_from: visible"})
    assert len(open_dataset(tmp_path / "other.yaml")[0].boxes) == 0


def test_kaists_regions_and_sets(tmp_path):
    rows = (
        KAIST
        + "people 1 1 9 9 0 0 0 0 0 0 0\nperson? 1 1 9 9 0 0 0 0 0 0 0\n"
        + "person 1 1 9 9 0 0 0 0 0 1 0"
    )
    for number in ("05", "11"):
        images = {f"images/set{number}/V000/{camera}/I1.jpg": 9 for camera in ("visible", "lwir")}
        write(tmp_path, images | {f"annotations/set{number}/V000/I1.txt": rows})
    (train,), (test,) = (open_dataset(tmp_path, split) for split in ("train", "test"))
    assert (train.name, test.name) == ("set05/V000/I1", "set11/V000/I1")
    assert train.ignore.tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/1.png": 0, "b/1.png": 0}, "found a, b, but no pair .* train_rgb"),
        ({"rgb/1.png": 0, "ir/1.png": 0, "thermal/1.png": 0}, "could be .*ir or .*thermal"),
        ({"rgb/1.png": 0, "ir/1.png": 0}, "found no labels"),
        ({"rgb/1.png": 0, "ir/1.png": 0, "labels/x.txt": YOLO}, "no label file is named like"),
        ({"a.yaml": "names: [a]", "b.yaml": "names: [a]"}, "a.yaml and b.yaml"),
        ({"a.yaml": "names: [a\nval: b"}, r"a\.yaml, line 2: not valid YAML"),
        ({"a.yaml": "names: [a]\nval: gone"}, "val is .*gone, which does not exist"),
        (
            {"a.yaml": "names: [a]\nnc: 2", "rgb/1.png": 0, "ir/1.png": 0, "labels/1.txt": ""},
            "nc is 2",
        ),
    ],
)
def test_what_cannot_be_told_says_what_to_write(tmp_path, files, message):
    with pytest.raises(InputError, match=message.replace(" train_rgb", "train_rgb")):
        open_dataset(write(tmp_path, files))


@pytest.mark.parametrize(
    ("folder", "pairs", "boxes", "rotated"),
    [
        ("street", 485, None, False),
        ("dronevehicle", 6, 57, True),
        ("kaist", 13, None, False),
        ("flir_aligned", 40, 364, False),
        ("llvip", 1, None, False),
        ("vedai", 4, 12, True),
    ],
)
def test_real_samples(real_data, folder, pairs, boxes, rotated):
    dataset = open_dataset(real_data / folder, "all")
    assert (len(dataset), dataset.rotated) == (pairs, rotated)
    assert boxes in (None, sum(len(frame.labels) for frame in dataset.frames))
    for sample in dataset.examples(3):
        assert (sample.boxes[:, :2].numpy() < sample.infrared.shape[::-1]).all()
