"""What only a real GPU can show: streams, graphs, devices, and waits for the host."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ivyolo import Detector, TrainConfig, ops, train
from ivyolo._support.cuda_graphs import CaptureError, GraphPool
from ivyolo.data import open_dataset
from ivyolo.training.graphed_step import GraphedStep
from tests.ops.scenes import clustered
from tests.training.support import step_and_batch

IS_REHEARSAL = "IVYOLO_REHEARSAL" in os.environ  # which runs on the CPU whatever can run there
GPU = torch.device("cpu" if IS_REHEARSAL else "cuda:0")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
pytestmark = [
    pytest.mark.skipif(not (torch.cuda.is_available() or IS_REHEARSAL), reason="no GPU"),
    pytest.mark.filterwarnings("error:.*a slower path is used"),  # a fallback would hide a fault
]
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


@needs_a_gpu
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


@needs_a_gpu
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


@needs_a_gpu
def test_a_training_step_never_waits(scenes):
    train_step, raw_batch, canvas = step_and_batch(scenes, GPU)
    train_step([raw_batch], canvas, 1e-3, 0.9)
    with no_waiting():
        losses = train_step([raw_batch], canvas, 1e-3, 0.9)
    assert losses.isfinite().all()


@needs_a_gpu
def test_a_failed_capture_leaves_the_process_working():
    pool, x = GraphPool(GPU), torch.ones(3, device=GPU)
    with pytest.raises(CaptureError):
        pool.capture("waits", lambda: x.sum().item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(3, device=GPU).sum() > 0
    assert torch.ones(3).pin_memory().cuda(non_blocking=True).sum() == 3
    torch.cuda.empty_cache()
    pool.capture("doubles", lambda: x * 2)
    assert pool.replay("doubles").tolist() == [2, 2, 2]


@needs_a_gpu
def test_destroying_a_pool_leaves_another_its_cublas_workspace():
    x = torch.ones(32768, 640, device=GPU, dtype=torch.bfloat16)
    kept, dropped = GraphPool(GPU), GraphPool(GPU)
    for pool in (kept, dropped):
        with pool.on_stream():
            expected = (x.T @ x).cpu()
        pool.capture("product", lambda: x.T @ x)
    del pool, dropped
    torch.cuda.empty_cache()
    assert torch.equal(kept.replay("product").cpu(), expected)


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_captured_step_learns(dtype, scenes):
    step, raw_batch, canvas = step_and_batch(scenes, GPU, dtype)
    graphed = GraphedStep(step)
    losses = torch.stack([graphed([raw_batch], canvas, 1e-3, 0.9).sum() for _ in range(30)])
    assert graphed.replays
    finite = losses[losses.isfinite()]  # float16 skips steps while it finds its loss scale
    assert finite[-1] < finite[0]


def test_training_with_validation_between_replays(scenes, tmp_path):
    settings = {"batch_size": 12, "image_size": 96, "validate_every": 1, "precision": "float16"}
    epochs = 2 if IS_REHEARSAL else 6  # a CPU is slow in float16
    assert train(TrainConfig(scenes, tmp_path / "run", epochs, **settings)).last.is_file()


def assert_same_objects(ours, theirs, least_iou):
    """Leaves out those that rounding could take across the confidence of 0.25."""
    for some, others in ((ours, theirs), (theirs, ours)):
        overlaps = ops.box_iou_rotated(some.boxes[some.scores > 0.5], others.boxes).numpy()
        assert np.all(overlaps.max(1, initial=0) > least_iou)


@pytest.mark.parametrize(("precision", "least_iou"), [("float32", 0.98), ("float16", 0.8)])
def test_a_replayed_detector_finds_what_the_cpu_does(precision, least_iou, trained, scenes):
    gpu = Detector.load(trained.last, device=GPU, precision=precision)
    cpu = Detector.load(trained.last, device="cpu", precision="float32")
    samples = open_dataset(scenes).examples(5)
    visible, infrared = zip(*((sample.visible, sample.infrared) for sample in samples), strict=True)
    expected = cpu(visible, infrared)
    assert any((detections.scores > 0.5).any() for detections in expected)
    for *pair, theirs in zip(visible, infrared, expected, strict=True):  # eager, captured, replayed
        assert_same_objects(gpu(*pair), theirs, least_iou)
    # Several batches, each uploaded while the one before it runs.
    for ours, theirs in zip(gpu(visible * 26, infrared * 26), expected * 26, strict=True):
        assert_same_objects(ours, theirs, least_iou)


def test_detectors_in_threads_capture_safely_and_free_their_memory(trained, scenes):
    (sample,) = open_dataset(scenes).examples(1)

    def detect(_):
        detector = Detector.load(trained.last, device=GPU)
        return [detector(sample.visible, sample.infrared) for _ in range(3)]

    with ThreadPoolExecutor(3) as threads:
        for eager, _, replayed in threads.map(detect, range(6)):
            assert torch.equal(eager.boxes, replayed.boxes)
    detect(None)
    before = torch.cuda.memory_allocated()
    detect(None)
    assert torch.cuda.memory_allocated() <= before
