"""The references against the paper's equations, written out a number at a time."""

import itertools

import pytest
import torch
from torch.nn import functional

from ivyolo.ops import reference


def test_weighted_fusion_is_equation_2():
    inputs = [torch.tensor([value]) for value in (1.0, 10.0, 100.0)]
    out = reference.weighted_fusion(inputs, torch.tensor([3.0, -5.0, 1.0]), eps=0.5)
    assert out.item() == pytest.approx((3 * 1 + 1 * 100) / 4.5)


def test_cross_fusion_is_the_brackets_of_equations_5_and_4():
    p1, p0, td, w1, w0, eps = 2.0, 3.0, 5.0, 0.7, 1.1, 0.01
    maps = (torch.tensor([value]) for value in (p1, p0, td))
    visible, infrared = reference.cross_fusion(*maps, torch.tensor([w1, w0]), eps)
    assert infrared.item() == pytest.approx((w0 * p0 + w1 * td) * w0 / ((w0 + w1) * w0 + eps))
    assert visible.item() == pytest.approx((w1 * p1 + w0 * td) * w1 / ((w1 + w0) * w1 + eps))


def test_the_pyramid_is_windows_of_growing_size():
    x = torch.randn(1, 1, 9, 11)
    out = reference.pyramid_max_pool(x, 3)
    for level, row, column in itertools.product(range(4), range(9), range(11)):
        window = x[
            0, 0, max(row - level, 0) : row + level + 1, max(column - level, 0) : column + level + 1
        ]
        assert out[0, level, row, column] == window.max()


def test_shuffle_attention_is_equations_6_to_8():
    x, (cw, cb, sw, sb) = torch.randn(2, 18, 4, 5), torch.randn(4, 3)
    out = reference.shuffle_attention(x, cw, cb, sw, sb, groups=3)
    for image, i, j in itertools.product(range(2), range(9), range(2)):
        channel = j * 9 + i
        plane, k = x[image, channel], channel % 3
        if channel % 6 < 3:
            gate = cw[k] * plane.mean() + cb[k]
        else:
            gate = sw[k] * functional.group_norm(plane[None, None], 1)[0, 0] + sb[k]
        torch.testing.assert_close(out[image, 2 * i + j], plane * gate.sigmoid())
