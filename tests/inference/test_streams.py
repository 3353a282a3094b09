import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from ivyolo import Detections, Detector, InputError
from ivyolo.imaging.losses import Losses
from ivyolo.inference.engine import Limits
from ivyolo.model.input_settings import ThermalLevels
from tests.imaging.support import encode
from tests.inference.support import assert_finds, assert_same, with_settings


def write_folders(root, pairs):
    folders = root / "visible", root / "infrared"
    for camera, folder in enumerate(folders):
        folder.mkdir(parents=True)
        for name, pair in pairs.items():
            Image.fromarray(pair[camera]).save(folder / f"{name}.png")
    return folders


def test_a_frame_at_fault_is_named_and_the_rest_go_on(detector, sample, tmp_path, caplog):
    good, bad = (sample.visible, sample.infrared), (sample.visible, sample.infrared[:30])
    folders = write_folders(tmp_path, {"first": good, "odd": bad, "third": good})
    assert [frame.name for frame, _ in detector.stream(*folders)] == ["first", "third"]
    assert "odd" in caplog.records[0].message
    assert "96x30" in caplog.records[0].message
    assert "skipped frames: 1" in caplog.records[-1].message
    losses = Losses()
    list(detector.stream(*folders, losses=losses))
    assert losses.counts == {"skipped frames": 1}

    with pytest.raises(InputError, match=r"odd.*homography"):
        list(detector.stream(*write_folders(tmp_path / "all", {"odd": bad})))


def test_stored_levels_apply_once(checkpoint, detector, sample, tmp_path):
    levels = ThermalLevels(black_hot=True)
    black_hot = Detector(with_settings(checkpoint, thermal=levels), precision="float32")
    folders = write_folders(tmp_path, {"a": (sample.visible, 255 - sample.infrared)})
    [(frame, detections)] = black_hot.stream(*folders)
    expected = detector(sample.visible, sample.infrared)
    assert_same(detections, expected)
    np.testing.assert_array_equal(frame.infrared, sample.infrared)
    np.testing.assert_array_equal(detections[:0].plot(), expected[:0].plot())


@pytest.fixture(scope="module")
def videos(sample, tmp_path_factory):
    """A still scene. The visible camera has twice the resolution, and half of the frames."""
    folder = tmp_path_factory.mktemp("videos")
    large = cv2.resize(sample.visible, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    visible = encode(folder / "visible.mkv", [large] * 4, pixels="bgr0")
    return visible, encode(folder / "infrared.mkv", [sample.infrared] * 8)


def test_boxes_stay_in_visible_pixels_while_that_camera_is_absent(detector, sample, videos):
    results = list(detector.stream(*videos, offset=0.2))
    assert [len(frame.cameras) for frame, _ in results] == [1, 1, 2, 2, 2, 2, 1, 1]
    infrared_only = detector(None, sample.infrared)
    for frame, detections in results:
        assert (detections.size, detections.in_infrared.size) == ((192, 128), (96, 64))
        expected = infrared_only.boxes if frame.visible is None else sample.boxes
        assert_finds(detections, expected * torch.tensor([2, 2, 2, 2, 1]))


def test_identities_survive_a_camera_dropping_out(detector, videos):
    pytest.importorskip("trackers")
    tracked = [detections for _, detections in detector.stream(*videos, track=True)]
    for with_ids, (_, plain) in zip(tracked, detector.stream(*videos), strict=True):
        assert_same(with_ids, plain)
    before, after = tracked[3], tracked[-1]
    assert len(set(before.track_ids.tolist()) - {-1}) == len(before)
    distances, nearest = torch.cdist(after.boxes[:, :2], before.boxes[:, :2]).min(1)
    same = (distances < 4) & (after.labels == before.labels[nearest])
    assert same.sum() >= 2
    assert after.track_ids[same].tolist() == before.track_ids[nearest[same]].tolist()


def follow(frames, confidence=0.25):
    """The track ids of each frame's rows of (cx, cy, w, h, angle, score)."""
    tracking = pytest.importorskip("ivyolo.inference.tracking")
    tracker = tracking.Tracker(Limits(confidence, 0.5, 300), frame_rate=10)
    ids = []
    for number, rows in enumerate(frames):
        rows = torch.tensor(rows).reshape(-1, 6)
        labels = torch.zeros(len(rows), dtype=torch.int64)
        tracked = tracker.update(Detections(rows[:, :5], rows[:, 5], labels, ["a"]), number / 10)
        assert torch.equal(tracked.boxes, rows[rows[:, 5] > 0.25, :5])
        ids.append(tracked.track_ids.tolist())
    return ids


def test_rotated_boxes_are_matched_by_their_true_overlap():
    # The two arms of an X have the same upright box. They swap places in the list in each frame.
    arms = [[(50 + n, 50, 60, 8, angle, 0.9) for angle in (0.7, -0.7)] for n in range(6)]
    for rows in arms:
        rows[1] = (rows[1][0] + 0.01, *rows[1][1:])
    ids = follow([rows[:: (-1) ** n] for n, rows in enumerate(arms)])
    assert ids[0] == [-1, -1]
    assert ids[1:] == [ids[1][:: (-1) ** n] for n in range(5)]
    assert len(set(ids[1])) == 2


def test_weak_detections_and_gaps_keep_a_track_alive():
    scores = [0.9] * 3 + [0.15] * 30 + [0.9] + [None] * 5 + [0.9]
    frames = [[(50, 50, 30, 10, n / 25, score)] if score else [] for n, score in enumerate(scores)]
    ids = follow(frames, confidence=(0.25,))
    assert ids[2] == ids[33] == ids[-1] != [-1]
