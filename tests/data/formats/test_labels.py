"""What labelling tools write. Every image is 160 x 128."""

import math

import cv2
import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.formats.annotation import Kind
from ivyolo.data.opening import open_labels
from tests.data.support import left_out, write

IMAGE = np.zeros((128, 160), np.uint8)
UPRIGHT, ROTATED = [80, 64, 100, 20, 0], [80, 64, 100, 20, math.pi / 3]
CORNERS = cv2.boxPoints(((80, 64), (100, 20), 60))[[1, 2, 3, 0]].tolist()
# An octagon, whose smallest rectangle is the upright one, and the same turned by 60 degrees.
OCTAGON = [[30, 56], [32, 54], [128, 54], [130, 56], [130, 72], [128, 74], [32, 74], [30, 72]]
TURNED = cv2.transform(np.float64([OCTAGON]), cv2.getRotationMatrix2D((80, 64), -60, 1))[0].tolist()
BNDBOX = "<bndbox><xmin>30</xmin><ymin>54</ymin><xmax>130</xmax><ymax>74</ymax></bndbox>"
CVAT_BOX = 'xtl="30" ytl="54" xbr="130" ybr="74"'


def voc(body):
    return {
        "Annotations/a.xml": f"<annotation><object><name>car</name>{body}</object></annotation>"
    }


def numbered(points):
    tags = (f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(points, 1))
    return f"<polygon>{''.join(tags)}</polygon>"


def nested(points):
    return f"<polygon>{''.join(f'<pt><x>{x}</x><y>{y}</y></pt>' for x, y in points)}</polygon>"


def cvat(tag, attributes):
    image = (
        f'<image name="a.png" width="160" height="128"><{tag} label="car" {attributes}/></image>'
    )
    return {"annotations.xml": f"<annotations><version>1.1</version>{image}</annotations>"}


def cvat_polygon(points):
    return cvat("polygon", f'points="{";".join(f"{x},{y}" for x, y in points)}"')


def labelme(shape_type, points):
    shape = {"label": "car", "points": points, "shape_type": shape_type}
    return {"infrared/a.json": {"shapes": [shape], "imageWidth": 160, "imageHeight": 128}}


def coco(**entry):
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 160, "height": 128}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [30, 54, 100, 20], **entry}],
    }
    return {"annotations/instances_default.json": content}


def yolo(*polygons):
    rows = (" ".join(map(str, np.divide(points, (160, 128)).flat)) for points in polygons)
    return {"labels/a.txt": "".join(f"0 {row}\n" for row in rows)}


def open_with(root, labels):
    return open_dataset(write(root, {"visible/a.png": IMAGE, "infrared/a.png": IMAGE, **labels}))


ROTATION = "<attribute><name>rotation</name><value>60.0</value></attribute>"
ROBNDBOX = f"<cx>80</cx><cy>64</cy><w>100</w><h>20</h><angle>{math.pi / 3}</angle>"
AS_ROTATED = {"data.yaml": "rotated: true"}
FORMS = {
    "roLabelImg": (voc(f"<robndbox>{ROBNDBOX}</robndbox>"), ROTATED),
    "CVAT's VOC": (voc(f"{BNDBOX}<attributes>{ROTATION}</attributes>"), ROTATED),
    "CVAT's VOC, unturned": (
        voc(f"{BNDBOX}<attributes>{ROTATION.replace('60', '0')}</attributes>"),
        UPRIGHT,
    ),
    "CVAT's LabelMe XML": (
        voc(
            f"<type>bounding_box</type>{nested([[30, 54], [130, 54], [130, 74], [30, 74]])}"
            "<attributes>occluded=False, rotation=60.0</attributes>"
        ),
        ROTATED,
    ),
    "VOC box and polygon": (voc(BNDBOX + numbered(OCTAGON)), UPRIGHT),
    "VOC polygon": (voc(nested(OCTAGON)), UPRIGHT),
    "VOC polygon, rotated": (voc(numbered(TURNED)) | AS_ROTATED, ROTATED),
    "CVAT box": (cvat("box", CVAT_BOX), UPRIGHT),
    "CVAT rotated box": (cvat("box", f'{CVAT_BOX} rotation="60.00"'), ROTATED),
    "CVAT ellipse": (cvat("ellipse", 'cx="80" cy="64" rx="50" ry="10" rotation="60"'), ROTATED),
    "CVAT mask": (cvat("mask", 'left="30" top="54" width="100" height="20"'), UPRIGHT),
    "CVAT polygon": (cvat_polygon(OCTAGON), UPRIGHT),
    "CVAT quadrilateral": (cvat_polygon(CORNERS), ROTATED),
    "CVAT's COCO": (coco(attributes={"rotation": 60.0}), ROTATED),
    "COCO rbox": (coco(rbox=ROTATED), ROTATED),
    "COCO polygon": (coco(bbox=[], segmentation=[np.ravel(OCTAGON).tolist()]), UPRIGHT),
    "COCO polygon, rotated": (coco(segmentation=[np.ravel(TURNED).tolist()]) | AS_ROTATED, ROTATED),
    "LabelMe rectangle": (labelme("rectangle", [[130, 54], [30, 74]]), UPRIGHT),
    "LabelMe circle": (labelme("circle", [[80, 64], [86, 72]]), [80, 64, 20, 20, 0]),
    "LabelMe oriented rectangle": (labelme("oriented_rectangle", CORNERS), ROTATED),
    "X-AnyLabeling rotation": (labelme("rotation", CORNERS), ROTATED),
    "LabelMe polygon": (labelme("polygon", OCTAGON), UPRIGHT),
    "YOLO polygon": (yolo(OCTAGON), UPRIGHT),
    "YOLO polygon, rotated": (yolo(TURNED) | AS_ROTATED, ROTATED),
    "YOLO pose": (
        {"labels/a.txt": "0 .5 .5 .625 .15625 .1 .1 .9 .9", "data.yaml": "kpt_shape: [2, 2]"},
        UPRIGHT,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_gives_the_box_that_was_drawn(form, tmp_path):
    labels, expected = FORMS[form]
    dataset = open_with(tmp_path, labels)
    ((cx, cy, w, h, angle),) = dataset[0].boxes.tolist()
    if w < h:
        w, h, angle = h, w, angle + math.pi / 2
    assert [cx, cy, w, h, angle % math.pi] == pytest.approx(expected, abs=1e-3)
    assert (dataset.rotated, left_out(dataset)) == (expected is ROTATED, [])


def test_four_points_are_a_rotated_box_unless_most_polygons_have_more(tmp_path):
    assert not open_with(tmp_path, yolo(CORNERS, OCTAGON, TURNED)).rotated
    assert open_with(tmp_path, yolo(CORNERS, np.add(CORNERS, 1), TURNED)).rotated


def test_yolo_boxes_and_polygons_share_a_file(tmp_path):
    rows = "0 0.5 0.5 0.25 0.25\n0 0.125 0.25 0.375 0.25 0.375 0.5 0.125 0.5 0.125 0.25\n"
    (sample,) = open_with(tmp_path, {"labels/a.txt": rows})
    assert sample.boxes.tolist() == [[80, 64, 40, 32, 0], [40, 48, 40, 32, 0]]


@pytest.mark.parametrize(
    "labels",
    [cvat("points", 'points="1,2"'), labelme("line", [[1, 2], [9, 9]]), coco(bbox=[]), voc("")],
)
def test_a_shape_with_no_box_is_counted(labels, tmp_path):
    dataset = open_with(tmp_path, labels)
    assert (len(dataset[0].boxes), left_out(dataset)) == (0, ["label with no box"])


@pytest.mark.parametrize(
    ("flag", "kind"),
    [(f, Kind.OBJECT) for f in ("0", "false", False, None, "0.0")]
    + [(f, Kind.REGION) for f in ("1", "True", True, 1)],
)
def test_iscrowd_may_be_text(flag, kind, tmp_path):
    assert open_with(tmp_path, coco(iscrowd=flag)).frames[0].annotation.kinds.tolist() == [kind]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (coco(bbox=[80, 64, 100, 20, 60]), "annotation 1: bbox is x, y, w, h"),
        (coco(bbox=[0.2, 0.4, 0.6, 0.2]), "seem to be fractions"),
        (coco(bbox_mode=0), "annotation 1: bbox is x, y, w, h"),
        (coco(angle=60), "annotation 1: has an angle .* degrees or radians"),
        (voc(f"{BNDBOX}<angle>1.05</angle>"), "object 1: has an angle"),
        ({"labels/a.xml": "<a><objects><object/></objects></a>"}, "a.xml: not VOC"),
        (cvat("box", 'xtl="30"'), "a.png, shape 1: a number is missing"),
        (labelme("polygon", [[1, 2, 3]]), "a.json, shape 1: each point"),
        ({"labels/a.txt": "1 1 9 1 9 9 1 9 car 0\n1 1 9 1 9 9 1 9 0 5 car 0"}, "line 2: more than"),
        (
            labelme("line", []) | {"infrared/a.txt": ""},
            r"a\.json and .*a\.txt: two sets .* `format:`",
        ),
    ],
)
def test_what_cannot_be_read_is_not_ignored(labels, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_with(tmp_path, labels)


def test_cvat_tracks_label_a_videos_frames(tmp_path):
    shapes = "".join(f'<box frame="{n}" outside="{int(n == 2)}" {CVAT_BOX}/>' for n in (1, 2))
    names = "".join(f"<label><name>{name}</name></label>" for name in ("van", "car"))
    task = f"<start_frame>0</start_frame><stop_frame>2</stop_frame><labels>{names}</labels>"
    track = f'<track label="car">{shapes}</track>'
    xml = f"<annotations><meta><task>{task}</task></meta>{track}</annotations>"
    write(
        tmp_path, {f"images/frame_00000{n}.PNG": IMAGE for n in range(3)} | {"annotations.xml": xml}
    )
    dataset = open_dataset(tmp_path, cameras="infrared")
    assert [sample.boxes.tolist() for sample in dataset] == [[], [UPRIGHT], []]
    assert (dataset.names, dataset[1].labels.tolist()) == (["van", "car"], [1])
    assert len(open_labels(tmp_path / "annotations.xml")) == 3
