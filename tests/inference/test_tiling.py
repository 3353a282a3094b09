from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ivyolo import Detector, InputError, ops
from ivyolo.inference.engine import Limits
from ivyolo.inference.pairs import Objects
from ivyolo.inference.tiling import merge_tiles, tile_grid


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400))
def test_tiles_of_one_size_cover_the_frame_and_overlap(width, height, side):
    tiles = tile_grid((width, height), side)
    assert (tiles[:, 2:] - tiles[:, :2] == (min(width, side), min(height, side))).all()
    assert tiles[0, :2].tolist() == [0, 0]
    assert tiles[-1, 2:].tolist() == [width, height]
    for starts in (np.unique(tiles[:, 0]), np.unique(tiles[:, 1])):
        assert (np.diff(starts) <= 0.75 * side + 1).all()


def objects(rows):
    boxes = np.array(rows, np.float32).reshape(-1, 5)
    scores = np.linspace(0.9, 0.8, len(boxes), dtype=np.float32)
    return Objects(boxes, scores, np.zeros(len(boxes), np.int64), truncated=False)


def seen_in(tile, boxes):
    """What a perfect detector finds: the box round the part of each object that the tile shows."""
    left, top, right, bottom = tile.tolist()
    window = ((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top), 0
    rows = []
    for cx, cy, w, h, angle in boxes:
        _, part = cv2.rotatedRectangleIntersection(((cx, cy), (w, h), np.degrees(angle)), window)
        if part is not None:
            axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            along = (part.reshape(-1, 2) - (left, top)) @ axes.T
            rows.append([*(along.min(0) + along.max(0)) / 2 @ axes, *np.ptp(along, axis=0), angle])
    return objects(rows)


@pytest.mark.parametrize("whole_frame_sees_them", [False, True])
@pytest.mark.parametrize("angle", [0, 0.4, -1.0])
def test_objects_across_seams_come_out_once_and_whole(angle, whole_frame_sees_them):
    boxes = [
        (88, 30, 12, 8, angle),  # within an overlap
        (100, 88, 14, 10, angle),  # on a seam
        (90, 190, 70, 16, angle),  # longer than the overlap
        (240, 160, 170, 24, angle),  # longer than a tile
        (176, 30, 10, 6, 0),  # two that touch
        (176, 36, 10, 6, 0),
    ]
    tiles = tile_grid((400, 325), 100)
    in_frame = objects(boxes if whole_frame_sees_them else [])
    in_tiles = [seen_in(tile, boxes) for tile in tiles]
    merged = merge_tiles(tiles, in_tiles, in_frame, Limits(0.25, 0.5, 300), None)
    overlaps = ops.box_iou_rotated(torch.tensor(boxes).float(), torch.from_numpy(merged.boxes))
    assert overlaps.shape == (6, 6)
    assert overlaps.amax(1).min() > 0.98

    cut = merge_tiles(tiles, in_tiles, in_frame, Limits(0.25, 0.5, 300), 5)
    assert (len(cut.boxes), cut.truncated, merged.truncated) == (5, True, False)


def test_a_mosaic_is_detected_as_its_scenes_are(checkpoint, samples, caplog):
    detector = Detector(replace(checkpoint, source_size=(96, 64)), precision="float32")
    rows = [samples[start : start + 4] for start in range(0, 16, 4)]
    visible = np.vstack([np.hstack([scene.visible for scene in row]) for row in rows])
    infrared = np.vstack([np.hstack([scene.infrared for scene in row]) for row in rows])
    offsets = [torch.tensor([96 * (n % 4), 64 * (n // 4), 0, 0, 0]) for n in range(16)]
    labelled = torch.cat([scene.boxes + at for scene, at in zip(samples, offsets, strict=True)])

    def f1(boxes):
        hits = (ops.box_iou_rotated(labelled, boxes).amax(1) > 0.5).sum() if len(boxes) else 0
        return 2 * hits / (len(labelled) + len(boxes))

    singly = [
        detector(s.visible, s.infrared).boxes + at for s, at in zip(samples, offsets, strict=True)
    ]
    assert f1(detector(visible, infrared, tile=True).boxes) > f1(torch.cat(singly)) - 0.07
    assert not caplog.text
    assert all(f1(whole.boxes) < 0.5 for whole in detector([visible] * 2, [infrared] * 2))
    assert caplog.text.count("tile=True") == 1

    assert len(detector(visible, infrared, 1, tile=200)) == 0
    with pytest.raises(InputError, match="tile must be"):
        detector(visible, infrared, tile=3)


def test_tiles_keep_the_scale_of_training(checkpoint):
    assert Detector(replace(checkpoint, source_size=(300, 480)), 192).tile_size == 960
