"""Rotated IoU, NMS and label assignment beside their peers."""

import cv2
import numpy as np
import pytest
import torch
import torchvision

from ivyolo import boxes as geometry
from ivyolo import ops
from ivyolo.ops.anchors import anchor_points
from tests.ops.scenes import clustered, scattered

SCENES = {
    "sparse": scattered,
    "clustered": clustered,
    "all overlapping": lambda count: scattered(count, side=8),
    "upright": lambda count: clustered(count, upright=True),
    "fixed density": lambda count: clustered(count, side=1024 * (count / 5000) ** 0.5),
}


def powerboxes_for(boxes):
    if boxes.is_cuda:
        pytest.skip("powerboxes has no GPU code")
    in_degrees = boxes.double().numpy() * [1, 1, 1, 1, 180 / np.pi]
    return pytest.importorskip("powerboxes"), in_degrees


@pytest.mark.parametrize("contender", ["ivyolo", "torchvision", "powerboxes"])
@pytest.mark.parametrize(
    ("scene", "count"),
    [
        ("sparse", 10),
        ("sparse", 1000),
        ("clustered", 1000),
        ("all overlapping", 1000),
        ("upright", 1000),
    ],
)
def test_iou_matrix(scene, count, contender, device, threads, race):
    boxes = SCENES[scene](2 * count).to(device)
    first, second = boxes[torch.randperm(2 * count)].chunk(2)
    function, arguments = ops.box_iou_rotated, (first, second)
    if contender == "torchvision":
        function = torchvision.ops.box_iou
        arguments = (*map(geometry.to_torchvision, arguments), "cxcywhr")
        if scene == "upright":
            arguments = geometry.to_xyxy(first), geometry.to_xyxy(second)
    elif contender == "powerboxes":
        powerboxes, arguments = powerboxes_for(torch.stack(arguments))
        parallel = "parallel_" * (torch.get_num_threads() > 1 and count > 10)
        function = getattr(powerboxes, f"{parallel}rotated_iou_distance")

    result = function(*arguments)
    result = torch.from_numpy(1 - result) if contender == "powerboxes" else result.cpu()
    errors = (result - ops.reference.box_iou_rotated(first, second).cpu()).abs()
    assert errors.max() < 1e-5 if contender == "ivyolo" else errors.mean() < 1e-3
    row = f"{count:,} x {count:,}, {scene}{threads}"
    race("iou", row, contender, lambda: function(*arguments))


@pytest.mark.parametrize("contender", ["ivyolo", "reference"])
@pytest.mark.parametrize("count", [100, 100_000])
def test_paired_iou(count, contender, device, race):
    first = scattered(count).to(device).requires_grad_()
    second = first.detach() + torch.randn(count, 5).to(device) * 2

    def call(function):
        return torch.autograd.grad(function(first, second).sum(), first)[0]

    function = (ops if contender == "ivyolo" else ops.reference).paired_box_iou_rotated
    assert (call(function) - call(ops.reference.paired_box_iou_rotated)).abs().mean() < 1e-5
    race("iou", f"{count:,} pairs, with backward", contender, lambda: call(function))


def nms_of(contender, boxes, scores, scene):
    if contender == "ivyolo":
        return lambda: ops.nms_rotated(boxes, scores, 0.5)
    if contender == "torchvision":
        if scene != "upright":
            pytest.skip("torchvision has no rotated NMS")
        xyxy, labels = geometry.to_xyxy(boxes), torch.zeros_like(scores).long()
        return lambda: torchvision.ops.batched_nms(xyxy, scores, labels, 0.5)
    powerboxes, in_degrees = powerboxes_for(boxes)
    values = scores.double().numpy()
    if contender == "powerboxes" and scene == "upright":
        xyxy = geometry.to_xyxy(boxes).double().numpy()
        return lambda: powerboxes.rtree_nms(xyxy, values, 0.5, 0.0)
    if contender == "powerboxes":
        return lambda: powerboxes.rtree_rotated_nms(in_degrees, values, 0.5, 0.0)
    if len(boxes) > 30_000 or scene == "upright":
        pytest.skip("OpenCV's time grows with the square of the count")
    rectangles, listed = geometry.to_opencv(boxes), scores.tolist()
    return lambda: cv2.dnn.NMSBoxesRotated(rectangles, listed, 0, 0.5)


@pytest.mark.parametrize("contender", ["ivyolo", "powerboxes", "OpenCV", "torchvision"])
@pytest.mark.parametrize(
    ("scene", "count"),
    [
        *(("clustered", count) for count in (10, 5000, 30_000)),
        *((scene, 5000) for scene in ("sparse", "all overlapping", "upright")),
        *(("fixed density", count) for count in (30_000, 300_000)),
    ],
)
def test_nms(scene, count, contender, device, threads, race):
    boxes, scores = SCENES[scene](count).to(device), (torch.randperm(count) + 1.0).to(device)
    call = nms_of(contender, boxes, scores, scene)
    kept = torch.tensor(call().tolist())
    if contender == "ivyolo" and count <= 5000:
        assert torch.equal(kept, ops.reference.nms_rotated(boxes.cpu(), scores.cpu(), 0.5))
    some = boxes.cpu()[kept[:2000]]
    assert (ops.box_iou_rotated(some, some).triu(1) > 0.501).sum() <= len(some) // 100
    assert kept[0] == scores.argmax().cpu()
    race("nms", f"{count:,}, {scene}{threads}", contender, call, memory=count > 10**5)


@pytest.mark.parametrize("contender", ["ivyolo", "torchvision", "Ultralytics"])
def test_nms_of_a_batch(contender, device, race, request):
    boxes = torch.stack([clustered(1000) for _ in range(32)]).to(device)
    scores, labels = torch.rand(32, 1000).to(device), torch.zeros(32, 1000).long().to(device)
    xyxy = geometry.to_xyxy(boxes)
    if contender == "Ultralytics":
        request.getfixturevalue("ultralytics")
        from ultralytics.utils.metrics import batch_probiou
        from ultralytics.utils.nms import TorchNMS

    def call():
        if contender == "ivyolo":
            limits = {"score_threshold": 0.0, "max_detections": 300}
            return ops.nms_rotated_padded(boxes, scores, 0.5, labels, **limits)[0]
        if contender == "torchvision":  # of the upright boxes round them
            return [torchvision.ops.nms(*own, 0.5) for own in zip(xyxy, scores, strict=True)]
        images = zip(boxes, scores, strict=True)
        return [TorchNMS.fast_nms(*own, 0.7, iou_func=batch_probiou) for own in images]

    assert all(40 <= (kept >= 0).sum() <= 150 for kept in call())  # of 50 objects
    race("nms", "32 images of 1,000, clustered", contender, call)


@pytest.mark.parametrize("contender", ["ivyolo", "Ultralytics"])
def test_assignment(contender, device, race, request):
    size, strides = (512, 640), (4, 8, 16, 32)
    points = anchor_points(size, strides, device)[:, :2]
    scores = torch.rand(8, len(points), 5).to(device)
    predicted, targets = (
        scattered(8 * n, 512).view(8, n, 5).to(device) for n in (len(points), 120)
    )
    predicted[..., :2] = points
    labels = torch.randint(5, (8, 120)).to(device)
    if contender == "Ultralytics":
        request.getfixturevalue("ultralytics")
        from ultralytics.utils.tal import RotatedTaskAlignedAssigner

        assigner = RotatedTaskAlignedAssigner(10, 5, 0.5, 6.0, list(strides))
        real = torch.ones(8, 120, 1, dtype=torch.bool, device=device)

    def call():
        if contender == "ivyolo":
            return ops.assign_labels(scores, predicted, targets, labels, size, strides).anchors >= 0
        return assigner(scores, predicted, points, labels[..., None], targets, real)[3]

    assert 0.8 < call().sum() / (8 * 120 * 10) <= 1
    race(
        "training", "assignment: 8 images, 120 boxes, 27,200 anchors", contender, call, memory=True
    )
