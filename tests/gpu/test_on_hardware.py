"""What only a real GPU can show: streams, graphs, devices, and waits for the host."""

import contextlib

import numpy as np
import pytest
import torch

from ivyolo import Detector, ops
from ivyolo.data import open_dataset
from tests.ops.scenes import clustered
from tests.training.support import step_and_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
LIMITS = {"score_threshold": 0.1, "max_detections": 300}


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def batch():
    return torch.stack([clustered(5000) for _ in range(4)]), torch.rand(4, 5000)


def test_kernels_follow_the_current_stream():
    boxes, x = clustered(500), torch.randn(2, 16, 20, 20)
    late_boxes, late_x = torch.zeros_like(boxes).cuda(), torch.zeros_like(x).cuda()
    sources = boxes.cuda(), x.cuda()
    ops.pyramid_max_pool(late_x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), ops.use_backend("fused"):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would read the zeros
        iou = ops.box_iou_rotated(late_boxes.copy_(sources[0]), late_boxes)
        pooled = ops.pyramid_max_pool(late_x.copy_(sources[1]))
    torch.cuda.synchronize()
    assert torch.equal(iou.cpu(), ops.box_iou_rotated(boxes, boxes))
    assert torch.equal(pooled.cpu(), ops.pyramid_max_pool(x))


def test_padded_nms_never_waits_and_replays_as_a_graph():
    boxes, scores = (tensor.cuda() for tensor in batch())
    ops.nms_rotated_padded(boxes, scores, 0.5, **LIMITS)
    with no_waiting():
        ops.nms_rotated_padded(boxes, scores, 0.5, **LIMITS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept, _ = ops.nms_rotated_padded(boxes, scores, 0.5, **LIMITS)
    others = batch()
    boxes.copy_(others[0]), scores.copy_(others[1])
    graph.replay()
    assert torch.equal(kept.cpu(), ops.nms_rotated_padded(*others, 0.5, **LIMITS)[0])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_kernels_run_on_their_tensors_device():
    boxes, x = clustered(100), torch.randn(1, 16, 8, 8)
    assert torch.equal(
        ops.box_iou_rotated(*[boxes.to("cuda:1")] * 2).cpu(), ops.box_iou_rotated(boxes, boxes)
    )
    assert torch.equal(ops.pyramid_max_pool(x.to("cuda:1")).cpu(), ops.pyramid_max_pool(x))


def test_a_training_step_never_waits(scenes):
    train_step, plan, canvas = step_and_batch(scenes, torch.device("cuda", 0))
    train_step([plan], canvas, 1e-3, 0.9)
    with no_waiting():
        losses = train_step([plan], canvas, 1e-3, 0.9)
    assert losses.isfinite().all()


def test_a_replayed_detector_finds_what_the_cpu_does(trained, scenes):
    gpu, cpu = (Detector.load(trained.last, device=d, precision="float32") for d in ("cuda", "cpu"))
    for sample in open_dataset(scenes).examples(5):  # eager, then captured, then replayed
        ours, theirs = (detector(sample.visible, sample.infrared, 0.5) for detector in (gpu, cpu))
        assert len(ours) == len(theirs)
        assert np.all(
            ops.box_iou_rotated(ours.boxes, theirs.boxes).numpy().max(1, initial=0) > 0.98
        )
