import math

import cv2
import numpy as np
import pytest
import torch

from ivyolo import boxes, ops
from tests.ops.scenes import scattered


def same_outline(a, b, tolerance=1e-3):
    return torch.cdist(a.double(), b.double()).amin(-1).max() < tolerance


def test_the_angle_turns_from_x_towards_y():
    corners = boxes.to_corners(torch.tensor([10, 20, 4, 2, math.pi / 2]))
    torch.testing.assert_close(corners, torch.tensor([[11.0, 18], [11, 22], [9, 22], [9, 18]]))
    assert boxes.to_xyxy(torch.tensor([[10, 20, 4, 2, 0]])).tolist() == [[8, 19, 12, 21]]
    assert boxes.from_xyxy(torch.tensor([[8, 19, 12, 21]])).tolist() == [[10, 20, 4, 2, 0]]


def test_corners_round_trip_in_any_order():
    original = (scattered(60) - torch.tensor([0, 0, 0, 0, math.pi])).view(3, 20, 5)
    corners = boxes.to_corners(original)
    torch.testing.assert_close(boxes.from_corners(corners), original, atol=1e-3, rtol=0)
    assert same_outline(
        boxes.to_corners(boxes.from_corners(corners[..., [2, 0, 3, 1], :])), corners
    )
    assert boxes.from_corners(torch.zeros(0, 4, 2)).shape == (0, 5)


def test_any_quadrilateral_gets_opencvs_smallest_rectangle():
    points = torch.rand(200, 4, 2) * 100
    expected = [np.prod(cv2.minAreaRect(own.numpy())[1]) for own in points]
    assert boxes.from_corners(points)[:, 2:4].prod(1).tolist() == pytest.approx(
        expected, rel=1.1e-3
    )


def test_opencv():
    original = scattered(30)
    rectangles = boxes.to_opencv(original)
    theirs = torch.tensor(np.array([cv2.boxPoints(rectangle) for rectangle in rectangles]))
    assert same_outline(boxes.to_corners(original), theirs)
    torch.testing.assert_close(boxes.from_opencv(rectangles), original)


def test_torchvision_and_detectron2():
    peer = pytest.importorskip("torchvision.ops")
    original = scattered(30, 100)
    theirs = boxes.to_torchvision(original)
    assert same_outline(
        boxes.to_corners(original), peer.box_convert(theirs, "cxcywhr", "xyxyxyxy").view(-1, 4, 2)
    )
    torch.testing.assert_close(boxes.from_torchvision(theirs), original)
    assert torch.equal(boxes.to_detectron2(original), theirs)
    upright = scattered(30, 100, upright=True)
    xyxy = boxes.to_xyxy(upright)
    torch.testing.assert_close(ops.box_iou_rotated(upright, upright), peer.box_iou(xyxy, xyxy))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_long_edge_form_is_the_same_box_in_one_range(dtype):
    original = scattered(60).to(dtype)
    original[:, 4] = torch.arange(-30, 30, dtype=torch.float64) * math.pi / 4  # on every border
    original[30:, 4] += torch.rand(30)
    result = boxes.to_long_edge(original)
    assert (result[:, 2] >= result[:, 3]).all()
    assert ((result[:, 4] >= -math.pi / 2) & (result[:, 4] < math.pi / 2)).all()
    assert same_outline(boxes.to_corners(result), boxes.to_corners(original))
    assert torch.equal(boxes.to_long_edge(result), result)
    np.testing.assert_array_equal(boxes.to_long_edge(original.numpy()), result.numpy(), strict=True)


def test_a_turning_object_keeps_its_sides_in_the_long_edge_form():
    turning = torch.tensor([[0, 0, 40, 10, angle] for angle in torch.linspace(-1.5, 1.5, 31)])
    nearest_upright = boxes.align_angles(turning, near=torch.zeros(31))
    assert len(nearest_upright[:, 2].unique()) == 2
    torch.testing.assert_close(boxes.to_long_edge(nearest_upright), turning)


def test_aligning_angles_keeps_the_box():
    original, near = scattered(50), torch.randn(50) * 9
    aligned = boxes.align_angles(original, near)
    assert (aligned[:, 4] - near).abs().max() <= math.pi / 4 + 1e-5
    assert same_outline(boxes.to_corners(aligned), boxes.to_corners(original))


def test_probiou_is_one_minus_the_hellinger_distance():
    pair = torch.tensor([[0, 1, 9, 4, 0.4], [2, -1, 5, 7, 2.0]], dtype=torch.float64)
    grid = torch.cartesian_prod(*[torch.linspace(-20, 20, 401, dtype=torch.float64)] * 2)
    densities = []
    for x, y, w, h, angle in pair:
        along, across = boxes.rotate(grid[:, 0] - x, grid[:, 1] - y, -angle)
        density = torch.exp(-6 * ((along / w) ** 2 + (across / h) ** 2))
        densities.append(density / density.sum())
    hellinger = (1 - (densities[0] * densities[1]).sqrt().sum()).sqrt()
    assert boxes.probiou(*pair).item() == pytest.approx(1 - hellinger.item(), abs=1e-6)
