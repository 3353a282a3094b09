import cv2
import numpy as np
import pytest
import torch

from ivyolo import boxes
from ivyolo.training.augment import Augmenter
from ivyolo.training.config import Recipe
from ivyolo.training.render import CAMERA_CHANNELS, render
from ivyolo.training.samples import TrainSample
from ivyolo.training.targets import MOST_TARGETS, limit_targets

STEADY = {"colour": 0, "visible_dropout": 0, "infrared_dropout": 0, "drift": 0}
UNMOVED = {"mosaic": 0, "zoom": 1, "shift": 0, "flip": 0, "colour": 0}
CANVAS = 128, 96


def sample(width, height, box, cameras="both"):
    """One white box on black."""
    pixels = np.zeros((height * 8, width * 8), np.uint8)
    cv2.fillConvexPoly(pixels, np.int32(boxes.to_corners(torch.tensor(box)).numpy() * 8), 255)
    pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    planes = np.stack([pixels] * 4)[CAMERA_CHANNELS[cameras]]
    return TrainSample(planes, np.float32([box]), np.array([1]))


def augmented(samples, recipe, rotated=False, cameras="both"):
    batch = Augmenter(recipe, CANVAS, (128, 128), rotated, cameras)(
        samples, np.random.default_rng(0)
    )
    return batch, render(batch, CANVAS)


@pytest.mark.parametrize("mosaic", [0, 0.5, 1])
@pytest.mark.parametrize("rotated", [False, True])
def test_boxes_and_both_cameras_move_together(rotated, mosaic):
    samples = [
        sample(*size, [22.0 + 3 * n, 40, 36, 14, 0.5 * rotated])
        for n, size in enumerate([(128, 96), (128, 70), (60, 128)] * 2)
    ]
    batch, images = augmented(samples, Recipe(mosaic=mosaic, **STEADY), rotated)
    assert torch.allclose(images[:, :3], images[:, 3:], atol=1e-5)
    y, x = torch.meshgrid(torch.arange(96) + 0.5, torch.arange(128) + 0.5, indexing="ij")
    assert (batch.labels == 1).sum() >= 5
    for image, own in zip(images[:, 3], batch.boxes[..., None, None], strict=True):
        along, across = boxes.rotate(x - own[:, 0], y - own[:, 1], -own[:, 4])
        outside = torch.maximum(along.abs() - own[:, 2] / 2, across.abs() - own[:, 3] / 2).amin(0)
        assert (image[outside < -0.5] > 0.5).all()
        assert (image[outside > 0.6] < 0.5).all()


def test_more_mosaic_draws_show_more_objects():
    samples = [sample(128, 96, [20.0, 20, 10, 10, 0])] * 40
    counts = [(augmented(samples, Recipe(mosaic_draws=n))[0].labels == 1).sum() for n in (1, 4)]
    assert counts[1] > 1.3 * counts[0]


def test_cameras_fail_one_at_a_time_and_drift_a_little():
    samples = [sample(128, 96, [60.0, 40, 36, 14, 0])] * 40
    images = augmented(samples, Recipe(drift=2 / 128, **UNMOVED))[1][:, 2:]
    blank = (images - 114 / 255).abs().amax((2, 3)) < 1e-4
    assert blank.any(0).all()
    assert not blank.all(1).any()
    shifts = (images.sum(2) * torch.arange(128)).sum(2) / images.sum((2, 3)) - 59.5
    assert 1.8 < shifts[~blank].abs().max() < 2.2
    assert (shifts.abs().amin(1) < 0.2).all()


@pytest.mark.parametrize("cameras", ["visible", "infrared"])
def test_a_single_camera_never_fails_or_drifts(cameras):
    one = sample(128, 96, [60.0, 40, 36, 14, 0], cameras)
    _, images = augmented([one] * 40, Recipe(drift=0.1, **UNMOVED), cameras=cameras)
    expected = torch.full((4, 96, 128), 114 / 255)
    expected[CAMERA_CHANNELS[cameras]] = torch.from_numpy(one.pixels) / 255
    torch.testing.assert_close(images, expected.expand_as(images), rtol=0, atol=1e-3)


def test_each_box_of_a_crowded_image_is_learnt_or_ignored():
    random = np.random.default_rng(0)
    crowd = random.uniform((0, 0, 2, 2, -1), (640, 512, 9, 9, 1), (1500, 5)).astype(np.float32)
    ever_learnt = np.zeros(len(crowd), bool)
    for _ in range(30):
        kept, indices = limit_targets(crowd, np.arange(len(crowd)), (640, 512), random)
        assert len(kept) == MOST_TARGETS
        np.testing.assert_equal(kept[indices >= 0], crowd[indices[indices >= 0]])
        others = np.delete(crowd, indices[indices >= 0], axis=0)
        ys = boxes.to_corners(torch.from_numpy(others)).numpy()[..., 1].clip(0, 512)
        covered = [(abs(ys - y) <= h / 2 + 1e-3).all(1) for _, y, _, h, _ in kept[indices < 0]]
        assert np.any(covered, axis=0).all()
        ever_learnt[indices[indices >= 0]] = True
    assert ever_learnt.all()
