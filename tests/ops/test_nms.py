import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ivyolo import ops
from ivyolo.boxes import align_angles
from tests.ops.scenes import clustered, scattered, slender
from tests.ops.test_iou import EMPTY
from tests.oracles import greedy_nms


def kept_on(device, boxes, scores, threshold, labels=None):
    labels = None if labels is None else labels.to(device)
    kept = ops.nms_rotated(boxes.to(device), scores.to(device), threshold, labels)
    assert kept.dtype == torch.int64
    return kept.tolist()


def expected(boxes, scores, threshold, labels=None):
    return greedy_nms(ops.reference.box_iou_rotated(boxes, boxes), scores, threshold, labels)


def one_huge_among_tiny():
    boxes = clustered(300, 4000)
    boxes[7] = torch.tensor([2000, 2000, 1e5, 1e5, 0.3])
    return boxes


SCENES = {
    "clustered": lambda: clustered(400, 300),
    "upright": lambda: clustered(300, 200, upright=True),
    "piled up": lambda: scattered(150, 8),
    "one huge among tiny": one_huge_among_tiny,
    "of every size": lambda: (
        clustered(300, 99) * (10 ** torch.randint(-3, 4, (300, 1)).float()).expand(-1, 5)
    ),
    "far apart": lambda: (
        clustered(300, 99) + torch.randint(-1, 2, (300, 1)) * torch.tensor([1e7, 0, 0, 0, 0])
    ),
    "one": lambda: scattered(1),
    "none": lambda: scattered(0),
}


@pytest.mark.parametrize("threshold", [0, 0.5])
@pytest.mark.parametrize("scene", SCENES)
def test_it_is_greedy_nms(box_device, scene, threshold):
    boxes = SCENES[scene]()
    scores = torch.randint(-9, 9, (len(boxes),)) / 4  # with many ties
    assert kept_on(box_device, boxes, scores, threshold) == expected(boxes, scores, threshold)


def test_many_candidates(box_device):
    boxes, scores = (
        clustered(4300, 1500),
        torch.rand(4300),
    )  # three spans on a GPU, three levels here
    overlaps = torch.cat([ops.reference.box_iou_rotated(part, boxes) for part in boxes.split(500)])
    assert kept_on(box_device, boxes, scores, 0.5) == greedy_nms(overlaps, scores, 0.5)


@given(st.integers(0, 700), st.floats(0, 1), st.sampled_from([5, 100, 3000]), st.integers(1, 5))
def test_the_cpu_tree_misses_nothing(count, threshold, side, classes):
    boxes, scores = clustered(count, side), torch.rand(count)
    labels = torch.randint(classes, (count,), dtype=torch.int16)
    overlaps = ops.box_iou_rotated(boxes, boxes)
    assert kept_on("cpu", boxes, scores, threshold, labels) == greedy_nms(
        overlaps, scores, threshold, labels
    )


@pytest.mark.parametrize("angle_range", [0, 0.02, math.pi])
@pytest.mark.parametrize(("width", "origin"), [(0.3, 0), (20, 0), (2, 1e6)])
def test_the_cpu_tree_misses_no_slender_box(width, origin, angle_range):
    boxes = torch.cat((slender(600, 200, width, angle_range), scattered(50, 200), EMPTY))
    boxes[::3] = align_angles(boxes[::3], near=boxes[::3, 4] + math.pi / 2)  # w and h exchanged
    boxes[:, :2] += origin
    scores, overlaps = torch.rand(len(boxes)), ops.box_iou_rotated(boxes, boxes)
    for threshold in (0, 0.001, 0.1, 0.3, 0.5, 0.8):
        assert kept_on("cpu", boxes, scores, threshold) == greedy_nms(overlaps, scores, threshold)


def test_labels_are_compared_as_integers(box_device):
    boxes, scores = clustered(200, 100), torch.rand(200)
    labels = torch.tensor([2**62, 2**62 + 1, -(2**62), 0])[torch.randint(4, (200,))]
    assert kept_on(box_device, boxes, scores, 0.4, labels) == expected(boxes, scores, 0.4, labels)


def test_a_suppressed_box_suppresses_nothing(box_device):
    chain = torch.tensor([[3.0 * i, 0, 10, 10, 0] for i in range(300)])
    assert kept_on(box_device, chain, -torch.arange(300.0), 0.5) == list(range(0, 300, 2))


def test_the_threshold_itself_does_not_suppress(box_device):
    boxes = torch.tensor([[0.0, 0, 6, 2, 0], [2, 0, 6, 2, 0], [0, 0, 6, 2, 0]])
    scores = torch.ones(3)
    assert kept_on(box_device, boxes, scores, 1) == [0, 1, 2]
    assert kept_on(box_device, boxes, scores, 0.5) == [0, 1]
    assert kept_on(box_device, boxes, scores, 0.499) == [0]


def test_empty_boxes_are_kept_and_nan_scores_come_last(box_device):
    boxes = torch.cat((EMPTY.repeat(20, 1), torch.tensor([[5, 5, 4, 4, 0]] * 2)))
    assert kept_on(box_device, boxes, torch.zeros(202), 0) == list(range(201))
    scores = torch.tensor([math.nan, -math.inf, -0.0, math.inf, 0.0, -math.nan])
    assert kept_on(box_device, scattered(6), scores, 1) == [3, 2, 4, 0, 1, 5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(box_device, dtype):
    boxes, scores = clustered(100, 200).to(dtype), torch.rand(100).to(dtype)
    assert kept_on(box_device, boxes, scores, 0.5) == expected(boxes, scores, 0.5)
    assert kept_on(box_device, boxes.float(), scores, 0.5) == expected(boxes.float(), scores, 0.5)


@pytest.mark.parametrize(
    ("batch", "count", "limit"), [(3, 270, 20), (2, 40, 300), (2, 0, 4), (0, 5, 4), (2, 5, 0)]
)
def test_padded(box_device, batch, count, limit):
    boxes = clustered(batch * count, 300).view(batch, count, 5)
    scores, labels = torch.randint(8, (batch, count)) / 8, torch.randint(3, (batch, count))
    scores[1:2] = math.nan  # an image with no candidates
    kept, counts = ops.nms_rotated_padded(
        boxes.to(box_device),
        scores.to(box_device),
        0.5,
        labels.to(box_device),
        score_threshold=0.25,
        max_detections=limit,
    )
    assert (kept.shape, counts.shape) == ((batch, limit), (batch,))
    for image in range(batch):
        live = (scores[image] > 0.25).nonzero()[:, 0]
        survivors = live[
            expected(boxes[image, live], scores[image, live], 0.5, labels[image, live])
        ].tolist()
        assert kept[image].tolist() == (survivors + [-1] * limit)[:limit]
        assert counts[image] == min(len(survivors), limit)
