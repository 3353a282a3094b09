import cv2
import numpy as np
import pytest
import torch

from ivyolo import boxes
from ivyolo.data import open_dataset
from ivyolo.training import augment
from ivyolo.training.config import Recipe
from ivyolo.training.loader import TrainSample, TrainSamples, epoch_order

STEADY = {"colour": 0, "visible_dropout": 0, "infrared_dropout": 0, "drift": 0}
CANVAS = 128, 96


def picture(width, height, box):
    """One white box on black."""
    pixels = np.zeros((height * 8, width * 8), np.uint8)
    cv2.fillConvexPoly(pixels, np.int32(boxes.to_corners(torch.tensor(box)).numpy() * 8), 255)
    pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return TrainSample(np.stack([pixels] * 4), np.float32([box]), np.array([1]))


@pytest.mark.parametrize("mosaic", [0, 1])
@pytest.mark.parametrize("rotated", [False, True])
def test_boxes_and_both_cameras_move_together(rotated, mosaic):
    pictures = [
        picture(*size, [22.0 + 3 * n, 40, 36, 14, 0.5 * rotated])
        for n, size in enumerate([(128, 96), (128, 70), (60, 128)] * 2)
    ]
    plan = augment.plan(
        pictures, CANVAS, Recipe(mosaic=mosaic, **STEADY), rotated, np.random.default_rng(0)
    )
    images = augment.render(plan, CANVAS)
    assert torch.allclose(images[:, :3], images[:, 3:], atol=1e-5)
    y, x = torch.meshgrid(torch.arange(96) + 0.5, torch.arange(128) + 0.5, indexing="ij")
    assert (plan.labels == 1).sum() >= 5
    for image, own in zip(images[:, 3], plan.boxes[..., None, None], strict=True):
        along, across = boxes.rotate(x - own[:, 0], y - own[:, 1], -own[:, 4])
        outside = torch.maximum(along.abs() - own[:, 2] / 2, across.abs() - own[:, 3] / 2).amin(0)
        assert (image[outside < -0.5] > 0.5).all()
        assert (image[outside > 0.6] < 0.5).all()


def test_cameras_fail_one_at_a_time_and_drift_a_little():
    pictures = [picture(128, 96, [60.0, 40, 36, 14, 0])] * 40
    recipe = Recipe(mosaic=0, zoom=1, shift=0, flip=0, colour=0, drift=2 / 128)
    images = augment.render(
        augment.plan(pictures, CANVAS, recipe, False, np.random.default_rng(0)), CANVAS
    )[:, 2:]
    blank = (images - 114 / 255).abs().amax((2, 3)) < 1e-4
    assert blank.any(0).all()
    assert not blank.all(1).any()
    shifts = (images.sum(2) * torch.arange(128)).sum(2) / images.sum((2, 3)) - 59.5
    assert 1.8 < shifts[~blank].abs().max() < 2.2
    assert (shifts.abs().amin(1) < 0.2).all()


def test_an_epoch_shows_every_picture():
    order = epoch_order(10, 4, seed=1, epoch=0)
    assert (order.shape, set(order.ravel())) == ((3, 4), set(range(10)))
    assert not np.array_equal(order, epoch_order(10, 4, seed=1, epoch=1))


def test_the_cache_keeps_to_its_budget_and_changes_nothing(scenes):
    pictures, cached = (
        TrainSamples(open_dataset(scenes), 48, budget) for budget in (3.5 * 4 * 32 * 48, 1e9)
    )
    assert (len(pictures._cache), pictures.canvas) == (3, (64, 32))
    np.testing.assert_equal(pictures[9], cached[9])
