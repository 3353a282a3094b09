import functools
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ivyolo import ops
from ivyolo.ops import _native
from tests import oracles
from tests.gpu.backends import HAS_GPU, pretend_gpu
from tests.ops.scenes import hard_families, scattered

EMPTY = torch.tensor(
    [
        [5, 5, 0, 4, 0],
        [5, 5, 4, -4, 0],
        [5, 5, -4, -4, 0],
        [math.nan, 5, 4, 4, 0],
        [5, math.inf, 4, 4, 0],
        [5, 5, math.inf, 4, 0],
        [5, 5, 4, math.nan, 0],
        [5, 5, 4, 4, math.nan],
        [5, 5, 4, 4, -math.inf],
        [5, 5, 4, 4, 1e13],
    ]
)


@functools.cache
def hard_pairs():
    torch.manual_seed(1)
    families = hard_families(100)
    cases = json.loads(Path(__file__).with_name("rotated_iou_cases.json").read_text())
    families["reported"] = tuple(torch.tensor([case[side] for case in cases]) for side in "ab")
    truths = {
        name: torch.tensor(list(map(oracles.box_iou, a.tolist(), b.tolist())), dtype=torch.float64)
        for name, (a, b) in families.items()
    }
    assert truths["reported"].tolist() == pytest.approx([case["iou"] for case in cases], abs=1e-12)
    return {name: (*families[name], truths[name]) for name in families}


def gradients(a, b):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    return torch.cat(
        torch.autograd.grad(ops.paired_box_iou_rotated(a, b).sum(), (a, b)), dim=-1
    ).cpu()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.float64, 1e-9)])
def test_hard_pairs_match_polygon_clipping(box_device, dtype, tolerance):
    for name, (a, b, truth) in hard_pairs().items():
        a, b = a.to(box_device, dtype), b.to(box_device, dtype)
        paired = ops.paired_box_iou_rotated
        for iou in (paired(a, b), paired(b, a), ops.box_iou_rotated(a, b).diagonal()):
            assert (iou.cpu() - truth).abs().max() < tolerance, name
            assert dtype == torch.float64 or (iou.cpu()[truth == 0] == 0).all(), name
        assert (paired(a, a) == (a[:, 2] > 0)).all(), name
        assert (ops.box_iou_rotated(b, b).diagonal() == 1).all(), name


@given(st.lists(st.floats(2**-10, 2**10, width=32), min_size=10, max_size=10))
def test_any_pair_matches_polygon_clipping(values):
    a, b = torch.tensor(values).view(2, 5)
    truth = oracles.box_iou(a.tolist(), b.tolist())
    assert ops.paired_box_iou_rotated(a, b).item() == pytest.approx(truth, abs=3e-6)


def test_the_cpu_and_cuda_round_alike(monkeypatch, request):
    a, b = (torch.cat(side) for side in zip(*hard_families(20).values(), strict=True))
    expected = ops.box_iou_rotated(a, b)
    if not HAS_GPU:
        pretend_gpu(monkeypatch, request.getfixturevalue("cuda_on_cpu"))
    device = "cuda" if HAS_GPU else "cpu"
    assert torch.equal(ops.box_iou_rotated(a.to(device), b.to(device)).cpu(), expected)


def test_every_instruction_set_rounds_alike():
    a, b = (torch.cat(side) for side in zip(*hard_families(20).values(), strict=True))
    results = []
    for level in range(3):
        _native.load("cpu").limit_isa(level)
        results.append((ops.box_iou_rotated(a, b), gradients(a, b)))
    _native.load.cache_clear()
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batch", "rows", "columns", "side"),
    [
        ((), 33, 2070, 300),  # more than one panel, and sparse
        ((2, 3), 17, 19, 20),  # dense, with partial blocks
        ((), 1, 1, 5),
        ((), 0, 4, 5),
        ((2,), 4, 0, 5),
        ((0,), 4, 3, 5),
    ],
)
def test_the_matrix_holds_every_pair(box_device, batch, rows, columns, side):
    a, b = (scattered(math.prod(batch) * n, side).view(*batch, n, 5) for n in (rows, columns))
    pairs = torch.broadcast_tensors(a[..., :, None, :], b[..., None, :, :])
    iou = ops.box_iou_rotated(a.to(box_device).requires_grad_(), b.to(box_device))
    assert not iou.requires_grad
    torch.testing.assert_close(
        iou.cpu(), ops.reference.paired_box_iou_rotated(*pairs), atol=3e-6, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_views_are_widened_first(box_device, dtype):
    table = (scattered(80, 100) * torch.tensor([1, 1, 9, 9, 1])).repeat(1, 2).to(box_device, dtype)
    a, b = table[::2, :5], table[1::2, 5:]  # whose areas overflow float16
    assert torch.equal(ops.box_iou_rotated(a, b), ops.box_iou_rotated(a.float(), b.float()))
    assert torch.equal(
        ops.paired_box_iou_rotated(a, b.float()), ops.paired_box_iou_rotated(a.float(), b)
    )
    torch.testing.assert_close(gradients(a, b), gradients(a.float(), b.float()).to(dtype))


def test_empty_boxes_overlap_nothing(box_device):
    empty = EMPTY.to(box_device)
    good = empty.new_tensor([[5, 5, 4, 4, 0.3]]).expand_as(empty)
    for a, b in ((empty, good), (good, empty), (empty, empty)):
        assert (ops.box_iou_rotated(a, b) == 0).all()
        assert (ops.paired_box_iou_rotated(a, b) == 0).all()
        assert (gradients(a, b) == 0).all()


@pytest.mark.parametrize("upright", [False, True])
def test_gradcheck(box_device, upright):
    a, b = (scattered(6, 30, upright).to(box_device, torch.float64).requires_grad_() for _ in "ab")
    assert torch.autograd.gradcheck(ops.paired_box_iou_rotated, (a, b))


def test_gradients_are_finite_on_hard_pairs_and_zero_at_a_perfect_fit(box_device):
    for name, (a, b, _) in hard_pairs().items():
        assert gradients(a.to(box_device), b.to(box_device)).isfinite().all(), name
    a = scattered(50).to(box_device)
    assert gradients(a, a).abs().max() < 1e-6


def test_a_coincident_edge_counts_half(box_device):
    a = torch.tensor([0.0, 0, 4, 2, 0], device=box_device)
    b = torch.tensor([1.0, 0, 4, 2, 0], device=box_device)
    # Growing b's height adds area but no overlap; shrinking it loses both.
    assert gradients(a, b)[8].item() == pytest.approx((-6 * 4 / 100 + (3 * 10 - 6 * 1) / 100) / 2)
