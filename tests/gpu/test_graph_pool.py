"""The rules of safe capture, on simulated CUDA, and the float32 setting."""

import threading

import pytest
import torch

from ivyolo._support.cuda_graphs import CaptureError, GraphPool, capture_lock
from ivyolo._support.float32 import exact_float32
from tests.gpu.simulated_cuda import DEVICE


def test_a_replay_reads_the_same_tensors(cuda):
    pool, x = GraphPool(DEVICE), torch.ones(3)
    pool.capture("double", lambda: x * 2)
    x.fill_(4)
    assert pool.replay("double").tolist() == [8, 8, 8]


def test_a_pools_graphs_share_a_stream_and_memory_that_no_other_pool_has(cuda):
    pools = [GraphPool(DEVICE) for _ in range(32)]
    for pool in pools:
        pool.capture("first", lambda: None)
        pool.capture("second", lambda: None)
    assert cuda.captures[::2] == cuda.captures[1::2]
    assert len({stream for stream, _ in cuda.captures}) == 32
    assert len({memory for _, memory in cuda.captures}) == 32

    with pytest.raises(CaptureError, match="every CUDA stream is taken"):
        GraphPool(DEVICE).capture("first", lambda: None)
    del pools[0]
    GraphPool(DEVICE).capture("first", lambda: None)
    assert cuda.captures[-1][0] is cuda.captures[0][0]


def test_a_failed_capture_drops_every_graph_and_leaves_the_pool_usable(cuda):
    pool, x = GraphPool(DEVICE), torch.ones(())
    pool.capture("good", lambda: x + 1)
    with pytest.raises(CaptureError, match="not permitted when stream is capturing"):
        pool.capture("bad", x.item)
    assert len(pool) == 0
    assert cuda.current is cuda.default
    pool.capture("good", lambda: x + 1)
    assert pool.replay("good") == 2
    assert cuda.captures[-1][1] is not cuda.captures[0][1], "a released pool was used again"


def test_a_graph_whose_function_raised_is_destroyed_at_once(cuda):
    with pytest.raises(CaptureError, match="ZeroDivisionError") as caught:
        GraphPool(DEVICE).capture("bad", lambda: 1 / 0)
    assert caught.traceback  # which still holds the graph
    assert cuda.destroyed == len(cuda.captures)


def test_a_pool_dropped_during_a_capture_is_destroyed_after_it(cuda):
    others = [GraphPool(DEVICE)]
    others[0].capture("old", lambda: None)
    pool = GraphPool(DEVICE)

    def drop_the_other_pool():
        others.clear()
        assert cuda.destroyed == 0

    pool.capture("new", drop_the_other_pool)
    assert cuda.destroyed == 1


def test_the_lock_is_held_for_the_whole_process_during_a_capture(cuda):
    acquired = []

    def try_from_another_thread():
        thread = threading.Thread(target=lambda: acquired.append(capture_lock.acquire(False)))
        thread.start()
        thread.join()

    GraphPool(DEVICE).capture("graph", try_from_another_thread)
    assert acquired == [False]


def precisions():
    backends = torch.backends
    settings = backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul
    return [setting.fp32_precision for setting in settings]


@pytest.mark.parametrize("setting", [None, torch.backends, torch.backends.cuda.matmul])
def test_tf32_is_off_in_the_block_and_as_it_was_afterwards(setting):
    at_start = precisions()
    try:
        if setting:
            setting.fp32_precision = "tf32"
        before = precisions()
        with exact_float32():
            with exact_float32():
                pass
            assert precisions()[2:] == ["ieee", "ieee"]
        assert precisions() == before
    finally:
        if setting:
            setting.fp32_precision = "none"
    assert precisions() == at_start, "an inherited value was turned into a fixed one"
    assert torch.backends.cudnn.allow_tf32  # raises if torch's two kinds of flag disagree
