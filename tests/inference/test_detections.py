import pickle
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from ivyolo import Detections, InputError


@pytest.fixture
def three():
    boxes = torch.tensor([[10, 20, 8, 4, 0], [30, 20, 6, 2, -np.pi / 2], [50, 9, 4, 4, 0.5]])
    return Detections(
        boxes,
        torch.tensor([0.75, 0.5, 0.25]),
        torch.tensor([1, 0, 1]),
        ["car", "person"],
        rotated=True,
        _infrared_boxes=boxes / 2,
        track_ids=torch.tensor([7, -1, 0]),
    )


def test_an_integer_or_iteration_gives_plain_values(three):
    assert three[0] == ("person", 1, 0.75, (10, 20, 8, 4, 0), (6, 18, 14, 22), 7)
    assert list(three) == [three[0], three[torch.tensor(1)], three[-1]]
    assert [detection.track_id for detection in three] == [7, None, 0]
    assert [record["track_id"] for record in three.as_records()] == [7, None, 0]
    with pytest.raises(IndexError):
        three[3]


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (slice(1, None), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        ([2, 0], [2, 0]),
        ([], []),
        (torch.tensor([True, False, True]), [0, 2]),
        (torch.tensor([1]), [1]),
        (np.array([False, False, False]), []),
        ([False, True, False], [1]),
    ],
)
def test_every_column_follows_a_selection(three, index, rows):
    records = three.as_records()
    assert three[index].as_records() == [records[row] for row in rows]


def test_supervision_gets_names_tracks_and_corners(three):
    pytest.importorskip("supervision")
    converted = three.to_supervision()
    np.testing.assert_allclose(converted.xyxy[1], [29, 17, 31, 23], atol=1e-5)
    assert converted["class_name"].tolist() == ["person", "car", "person"]
    assert converted.tracker_id.tolist() == [7, -1, 0]
    assert converted["xyxyxyxy"][0].tolist() == [[6, 18], [14, 18], [14, 22], [6, 22]]
    assert len(three[:0].to_supervision()) == 0


def test_plot_draws_on_the_images_without_keeping_them(detector, sample, tmp_path):
    detections = detector(sample.visible.copy(), sample.infrared.copy())
    picture = detections.plot()
    assert picture.shape == (64, 2 * 96, 3)
    assert (picture[:, :96] != sample.visible).any()
    np.testing.assert_array_equal(detections[:0].plot()[:, :96], sample.visible)

    visible = sample.visible.copy()
    detections = detector(visible, None)
    reference = weakref.ref(visible)
    del visible
    Image.fromarray(sample.infrared).save(tmp_path / "infrared.png")
    assert detector(None, tmp_path / "infrared.png").plot().shape == (64, 96, 3)
    assert reference() is None
    for without_images in (detections, pickle.loads(pickle.dumps(detections))):
        with pytest.raises(InputError, match=r"plot\(visible, infrared\)"):
            without_images.plot()
        assert without_images.plot(sample.visible).shape == (64, 96, 3)
