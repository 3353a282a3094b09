"""Rotated IoU, NMS and label assignment beside their peers."""

import functools
from collections.abc import Callable, Iterator

import cv2
import numpy as np
import torch
from torch import Tensor

from bench import peers
from bench.race import OURS, Entry, Options, Race, peak_megabytes, threads
from ivyolo import boxes as geometry
from ivyolo import ops
from ivyolo.ops.anchors import anchor_points
from tests.ops.scenes import clustered, scattered

POWERBOXES = "powerboxes (float64)"


def thin_diagonals(count: int) -> Tensor:
    """Long, thin and parallel: their upright bounds overlap far more than they do."""
    boxes = scattered(count)
    boxes[:, 2:] = torch.tensor([600, 0.05, torch.pi / 4])
    return boxes


SCENES = {
    "sparse": scattered,
    "clustered": clustered,
    "all overlapping": lambda count: scattered(count, side=8),
    "upright": lambda count: clustered(count, upright=True),
    "fixed density": lambda count: clustered(count, side=1024 * (count / 5000) ** 0.5),
    "thin diagonals": thin_diagonals,
}


def in_degrees(boxes: Tensor) -> np.ndarray:
    return boxes.double().numpy() * [1, 1, 1, 1, 180 / np.pi]


def iou_matrix(options: Options, scene: str, count: int) -> Iterator[Race]:
    boxes = SCENES[scene](2 * count).to(options.device)
    first, second = boxes[torch.randperm(2 * count)].chunk(2)
    calls = {OURS: functools.partial(ops.box_iou_rotated, first, second)}
    if torchvision := peers.optional("torchvision"):
        box_iou = torchvision.ops.box_iou
        if scene == "upright":
            calls["torchvision"] = functools.partial(
                box_iou, *map(geometry.to_xyxy, (first, second))
            )
        elif torchvision.__version__ >= "0.29":  # the first that we know to take rotated boxes
            rotated = map(geometry.to_torchvision, (first, second))
            calls["torchvision"] = functools.partial(box_iou, *rotated, "cxcywhr")
    if boxes.is_cpu and (powerboxes := peers.optional("powerboxes")):
        distance = powerboxes.rotated_iou_distance
        calls[POWERBOXES] = functools.partial(distance, in_degrees(first), in_degrees(second))

    expected = ops.reference.box_iou_rotated(first[:200].double(), second.double()).cpu()
    for name, call in calls.items():
        result = torch.from_numpy(1 - call()) if name == POWERBOXES else call().cpu()
        errors = (result[:200] - expected).abs()
        assert errors.max() < 1e-5 if name == OURS else errors.mean() < 1e-3, name
    with threads(1):
        yield Race(f"{count:,} x {count:,}, {scene}", calls, rounds=7)


def paired_iou(options: Options, count: int) -> Iterator[Race]:
    first = scattered(count).to(options.device).requires_grad_()
    second = first.detach() + torch.randn(count, 5).to(options.device) * 2

    def gradient(function: Callable) -> Tensor:
        return torch.autograd.grad(function(first, second).sum(), first)[0]

    calls = {
        OURS: functools.partial(gradient, ops.paired_box_iou_rotated),
        "reference": functools.partial(gradient, ops.reference.paired_box_iou_rotated),
    }
    assert (calls[OURS]() - calls["reference"]()).abs().mean() < 1e-5
    with threads(1):
        yield Race(f"{count:,} pairs, with backward", calls, rounds=7)


def misplaced_boxes(boxes: Tensor, scores: Tensor, kept: Tensor) -> float:
    """The share of a sample of boxes that break greedy NMS's rule, which has only one solution:
    a box is kept exactly if no better kept box overlaps it by more than the threshold."""
    boxes, scores, kept = boxes.cpu(), scores.cpu(), kept.cpu()
    sample = torch.cat((torch.randperm(len(boxes))[:1500], kept[torch.randperm(len(kept))[:500]]))
    better = scores[kept] > scores[sample, None]
    suppressed = ((ops.box_iou_rotated(boxes[sample], boxes[kept]) > 0.5) & better).any(1)
    return (suppressed == torch.isin(sample, kept)).float().mean().item()


def nms(options: Options, scene: str, count: int) -> Iterator[Race]:
    boxes = SCENES[scene](count).to(options.device)
    scores = (torch.randperm(count) + 1.0).to(options.device)
    xyxy = geometry.to_xyxy(boxes)
    calls = {OURS: functools.partial(ops.nms_rotated, boxes, scores, 0.5)}
    if boxes.is_cpu and scene != "thin diagonals" and (powerboxes := peers.optional("powerboxes")):
        upright = scene == "upright"
        function = powerboxes.rtree_nms if upright else powerboxes.rtree_rotated_nms
        table = xyxy.double().numpy() if upright else in_degrees(boxes)
        calls[POWERBOXES] = functools.partial(function, table, scores.double().numpy(), 0.5, 0.0)
    if scene == "upright" and (torchvision := peers.optional("torchvision")):
        calls["torchvision"] = functools.partial(torchvision.ops.nms, xyxy, scores, 0.5)
    elif boxes.is_cpu and scene == "clustered" and count <= 5000:  # its time is quadratic
        rectangles, listed = geometry.to_opencv(boxes), scores.tolist()
        calls["OpenCV"] = functools.partial(cv2.dnn.NMSBoxesRotated, rectangles, listed, 0, 0.5)

    notes = {}
    for name, call in calls.items():
        # The peers' IoUs are not exact, and OpenCV counts a box inside another as identical.
        misplaced = misplaced_boxes(boxes, scores, torch.tensor(call().tolist()))
        assert misplaced <= (0 if name == OURS else 0.02), (name, misplaced)
        if count > 100_000:
            notes[name] = f"peak {peak_megabytes(call, options.device):.0f} MB"
    with threads(1):
        yield Race(f"{count:,}, {scene}", calls, rounds=7, notes=notes)


def nms_of_a_batch(options: Options) -> Iterator[Race]:
    boxes = torch.stack([clustered(1000, upright=True) for _ in range(32)]).to(options.device)
    scores, xyxy = torch.rand(32, 1000).to(options.device), geometry.to_xyxy(boxes)
    calls = {
        OURS: lambda: ops.nms_rotated_padded(
            boxes, scores, 0.5, score_threshold=0.0, max_detections=300
        )[0]
    }
    if torchvision := peers.optional("torchvision"):
        images = list(zip(xyxy, scores, strict=True))
        calls["torchvision"] = lambda: [torchvision.ops.nms(*image, 0.5) for image in images]
    for call in calls.values():
        for image, kept in enumerate(call()):
            assert misplaced_boxes(boxes[image], scores[image], kept[kept >= 0]) <= 0.002
    with threads(1):
        yield Race("32 images of 1,000, upright", calls, rounds=7)


def assignment(options: Options) -> Iterator[Race]:
    device, size, strides = options.device, (512, 640), (4, 8, 16, 32)
    points = anchor_points(size, strides, device)[:, :2]
    scores = torch.rand(8, len(points), 5).to(device)
    predicted = scattered(8 * len(points), 512).view(8, -1, 5).to(device)
    predicted[..., :2] = points
    targets = scattered(8 * 120, 512).view(8, -1, 5).to(device)
    labels = torch.randint(5, (8, 120)).to(device)
    calls = {
        OURS: lambda: (
            ops.assign_labels(scores, predicted, targets, labels, size, strides).anchors >= 0
        )
    }
    if peers.optional("ultralytics"):
        from ultralytics.utils.tal import RotatedTaskAlignedAssigner

        assigner = RotatedTaskAlignedAssigner(10, 5, 0.5, 6.0, list(strides))
        real = torch.ones(8, 120, 1, dtype=torch.bool, device=device)
        arguments = scores, predicted, points, labels[..., None], targets, real
        calls["Ultralytics"] = lambda: assigner(*arguments)[3]
    notes = {}
    for name, call in calls.items():
        assert 0.8 < call().sum() / (8 * 120 * 10) <= 1
        notes[name] = f"peak {peak_megabytes(call, device):.0f} MB"
    yield Race("assignment: 8 images, 120 boxes, 27,200 anchors", calls, rounds=7, notes=notes)


def entries(options: Options) -> Iterator[Entry]:
    headlines = {("upright", 5000), ("sparse", 1000)}
    nms_cases = [("upright", 5000), *(("clustered", count) for count in (10, 5000, 30_000))]
    nms_cases += [("sparse", 5000), ("all overlapping", 5000), ("fixed density", 300_000)]
    nms_cases += [("thin diagonals", 5000), ("thin diagonals", 50_000)]
    iou_cases = [("sparse", 10), *((scene, 1000) for scene in list(SCENES)[:4])]
    if options.device.type == "cuda":
        iou_cases.append(("sparse", 10_000))  # large enough to be bound by writing
    for table, races, cases in (("nms", nms, nms_cases), ("iou", iou_matrix, iou_cases)):
        for case in cases:
            headline = case in headlines or case[1] == 10_000
            yield Entry(table, str(case), functools.partial(races, options, *case), headline)
    yield Entry("nms", "batch", functools.partial(nms_of_a_batch, options))
    for count in (100, 100_000):
        yield Entry("iou", f"{count} pairs", functools.partial(paired_iou, options, count))
    yield Entry("training", "assignment", functools.partial(assignment, options))
