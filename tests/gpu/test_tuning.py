"""Choosing by trial, and falling back when a path fails, on simulated CUDA."""

import json
import warnings

import pytest
import torch

from ivyolo import ops
from ivyolo._support.cuda_graphs import GraphPool
from ivyolo.inference.heads import HeadEnds
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.ops import tuning
from ivyolo.ops.anchors import anchor_points
from tests.gpu.backends import HAS_GPU, pretend_gpu
from tests.gpu.simulated_cuda import DEVICE, restart_tuning


class Path:
    def __init__(self, microseconds, value=1.0):
        self.microseconds, self.value, self.calls = microseconds, value, 0

    def __call__(self):
        self.calls += 1
        if self.value is None:
            raise OSError("no compiler")
        return [torch.tensor([self.value])]


def choose(key="job: one", **paths):
    return tuning.choose(DEVICE, key, lambda: paths, 0.01, timer=lambda path: path.microseconds)


def test_the_fastest_right_path_wins_and_is_remembered_for_that_card(cuda):
    assert choose(torch=Path(9), slow=Path(12), fast=Path(3, 1.005)) == "fast"
    restart_tuning()
    paths = {"torch": Path(1), "fast": Path(3)}
    assert choose(**paths) == "fast"
    assert paths["fast"].calls == 0
    assert tuning.choices(DEVICE)["job: one"].microseconds == {"torch": 9, "slow": 12, "fast": 3}

    cuda.card = "Another GPU"
    restart_tuning()
    assert choose(**paths) == "torch"


@pytest.mark.parametrize(
    ("value", "cause"), [(None, "no compiler"), (1.1, "by 0.1"), (float("nan"), "by nan")]
)
def test_a_broken_path_loses_with_one_warning_and_is_tried_again_next_time(cuda, value, cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        winners = [choose(key, torch=Path(9), ours=Path(1, value)) for key in ("job: a", "job: b")]
    assert (winners, len(caught)) == (["torch", "torch"], 1)
    restart_tuning()
    assert choose("job: a", torch=Path(9), ours=Path(1)) == "ours"


def test_a_recording_repeats_its_choices_whatever_the_cache_says(cuda):
    with tuning.recording() as first_run:
        choose(torch=Path(9), ours=Path(1))
    tuning.cache_file(DEVICE).unlink()
    restart_tuning()
    assert choose(torch=Path(1), ours=Path(9)) == "torch"
    with tuning.recording(json.loads(json.dumps(first_run))) as second_run:
        assert choose(torch=Path(1), ours=Path(9)) == "ours"
    assert second_run == {"job: one": "ours"}


@pytest.mark.parametrize("content", ["{", "[]", '{"job: one": {"winner": "gone"}}', None])
def test_a_damaged_or_unwritable_cache_costs_only_the_trial(cuda, content):
    path = tuning.cache_file(DEVICE)
    if content is None:
        path.parent.write_text("a file where the folder should be")
    else:
        path.parent.mkdir()
        path.write_text(content)
    assert choose(torch=Path(9), ours=Path(1)) == "ours"


def test_nothing_is_tried_during_a_capture(cuda):
    ours = Path(1)
    assert GraphPool(DEVICE).capture("graph", lambda: choose(torch=Path(9), ours=ours)) == "torch"
    assert (ours.calls, tuning.choices(DEVICE)) == (0, {})


def convolution():
    layer = ops.fold(ops.Conv(8, 16, 3), torch.float16)
    x = torch.randn(1, 8, 4, 4).half()
    return lambda: [layer(x)]


def batch_norm():
    layer = ops.Conv(4, 8)
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)

    def run():
        layer.norm.reset_running_stats()
        out = layer(x)
        (grad,) = torch.autograd.grad(out.square().sum(), layer.conv.weight)
        return [out, grad, *(buffer.clone() for buffer in layer.buffers())]

    return run


def head_ends():
    heads = IVYOLO(ModelConfig(["a"])).heads[2:].requires_grad_(False)
    features = [torch.randn(1, 32, side, side) for side in (2, 1)]
    anchors = anchor_points((32, 32), (16, 32), DEVICE)
    ends = HeadEnds(heads, (16, 32))

    def run():
        output = ends(features, features, anchors)
        return [output.scores, output.decode(torch.tensor([[4, 1]]))]

    return run


def refuse(*arguments, **options):
    raise OSError("no compiler")


def write_zeros(out, statistics=None, **others):
    out.zero_()
    if statistics is not None:
        statistics.fill_(1)


@pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
@pytest.mark.parametrize("fault", ["raises", "is wrong", "raises after it has won"])
@pytest.mark.parametrize(
    ("build", "launcher"),
    [
        (convolution, "conv.conv_silu"),
        (batch_norm, "batch_norm_silu"),
        (head_ends, "heads.class_scores"),
        (head_ends, "heads.decode_boxes"),
    ],
)
def test_each_kernel_falls_back_with_one_message(cuda, monkeypatch, build, launcher, fault):
    pytest.importorskip("triton")
    run = build()
    with ops.use_backend("reference"):
        expected = run()
    pretend_gpu(monkeypatch)
    # Ours come after torch's, so falling times make them win.
    times = iter(range(1000, 0, -1))
    monkeypatch.setattr(tuning, "_median_time", lambda candidate, timer: next(times))
    if fault == "raises after it has won":
        with warnings.catch_warnings(action="error"):
            assert tuning.difference(run(), expected, 1e-2) is None
        assert all(choice.winner != tuning.TORCH for choice in tuning.choices(DEVICE).values())

    broken = write_zeros if fault == "is wrong" else refuse
    monkeypatch.setattr(f"ivyolo.ops._triton.{launcher}", broken)
    with pytest.warns(RuntimeWarning, match="a slower path is used") as caught:
        results = [run(), run()]
    assert len(caught) == 1
    assert [tuning.difference(result, expected, 1e-2) for result in results] == [None, None]
    if broken is refuse:
        with ops.use_backend("fused"), pytest.raises(OSError, match="no compiler"):
            run()
