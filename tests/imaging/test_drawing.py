"""Pictures that let small objects be seen."""

import numpy as np
import pytest
import torch

from ivyolo.imaging import drawing
from ivyolo.imaging.lettering import text_mask

BLACK = np.zeros((200, 240), np.uint8)


def overlay(boxes, names=("pedestrian",), **fields):
    boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 5)
    labels = torch.zeros(len(boxes), dtype=torch.int64)
    return drawing.Overlay(boxes, labels, names, torch.full((len(boxes),), 0.9), **fields)


@pytest.mark.parametrize("pitch", [14, 30, 60])
def test_no_caption_covers_a_small_object(pitch):
    centres = [(x, y) for x in range(20, 220, pitch) for y in range(30, 180, pitch)]
    boxes = [(x, y, 10, 10, 0) for x, y in centres] + [(120, 110, 150, 120, 0)]
    picture = drawing.draw(BLACK, overlay(boxes))
    on_the_large_outline = lambda x, y: min(abs(abs(x - 120) - 75), abs(abs(y - 110) - 60)) < 6  # noqa: E731
    for x, y in centres:
        assert on_the_large_outline(x, y) or not picture[y - 3 : y + 3, x - 3 : x + 3].any()
    renamed = drawing.draw(BLACK, overlay(boxes[:-1], ["bicycle"]))
    assert not np.array_equal(
        renamed, drawing.draw(BLACK, overlay(boxes[:-1]))
    )  # the key names them


@pytest.mark.parametrize(
    "names",
    [
        ("行人", "车辆"),
        ("くるま", "バイク"),
        ("사람", "차량"),
        ("кот", "дом"),
        ("άνω", "ήχο"),
        ("قطة", "كلب"),
        ("कार", "घर"),
        ("รถ", "คน"),
        ("car 车", "car 人"),
    ],
)
def test_class_names_are_drawn_in_any_script(names, caplog):
    first, second = (drawing.draw(BLACK, overlay([120, 100, 80, 80, 0], [name])) for name in names)
    assert not np.array_equal(first, second)
    assert text_mask(names[0], 20).shape[1] < 20 * len(names[0])  # letters, not code points
    assert not caplog.text


def test_letters_that_no_font_has_are_spelt_out(caplog):
    assert text_mask("\U0010fffd", 20).shape[1] > 60
    assert "No installed font" in caplog.text


def test_track_ids_and_labels_show():
    box = [120, 100, 80, 80, 0]
    plain, untracked, first, second = (
        drawing.draw(BLACK, overlay(box, track_ids=None if n is None else torch.tensor([n])))
        for n in (None, -1, 1, 2)
    )
    assert np.array_equal(plain, untracked)
    assert not np.array_equal(first, second)
    labelled = drawing.draw(BLACK, overlay(box), truth=overlay([50.5, 150.5, 40, 40, 0]))
    assert labelled[150, 30].min() > 200


def test_each_camera_has_its_own_boxes_and_marks():
    boxes = overlay([60.5, 100.5, 80, 80, 0], infrared_boxes=torch.tensor([[90.25, 50, 40, 40, 0]]))
    small = BLACK[::2, ::2]
    picture = drawing.side_by_side(np.dstack([BLACK] * 3), small, boxes)
    assert picture.shape == (200, 480, 3)
    assert picture[100].any(axis=1).nonzero()[0].tolist() == pytest.approx(
        [x + dx for x in (20, 100, 380, 460) for dx in (-1, 0, 1)], abs=1
    )
    dropped = drawing.side_by_side(BLACK, BLACK, overlay([]), dropped="infrared")
    assert (dropped[:, :240].any(), dropped[:, 240:].any()) == (False, True)
    absent = drawing.side_by_side(None, small, overlay([]), panel=drawing.video_panel((121, 99)))
    assert absent.shape == (100, 240, 3)
    assert (absent[:, :120].any(), absent[:, 120:].any()) == (True, False)


def test_a_sheet_names_its_pictures():
    pictures = [np.full((50, 100, 3), 200, np.uint8)] * 3
    first, second = (
        drawing.sheet(pictures, 2, 200, ["a", "b", name]) for name in ("1.jpg", "2.jpg")
    )
    rows, columns = (first != second).any(axis=2).nonzero()
    assert rows.min() > len(first) / 2
    assert columns.max() < 200


def test_boxes_that_make_no_sense_do_no_harm():
    boxes = [[np.nan] * 5, [1e30, -1e30, 5, 5, 0], [-50, -50, 10, 10, 0], [0, 0, 0, 0, 0]]
    assert drawing.draw(BLACK[:3, :2], overlay(boxes)).shape == (3, 2, 3)
