"""The CPU kernels for the parts of a training step that lie outside the network."""

import pytest
import torch
from torch.nn import functional

from ivyolo.ops import _native
from ivyolo.ops.mean_bins import mean_bins
from ivyolo.ops.mosaics import render_mosaics
from ivyolo.ops.orthogonalise import orthogonalise_
from ivyolo.ops.reference import mosaics as reference
from ivyolo.ops.reference.orthogonalise import COEFFICIENTS, STEPS, orthogonalise
from ivyolo.training import loss
from tests.ops.test_layers import TOLERANCES

ITERATION = COEFFICIENTS, STEPS


@pytest.fixture(params=range(3), ids=["baseline", "AVX2", "AVX-512"])
def _instruction_set(request):
    _native.load("cpu").limit_isa(request.param)
    yield
    _native.load.cache_clear()


def mosaics(channels):
    """Three images, turned at random, that show all four quadrants and what lies beyond them."""
    torch.manual_seed(0)
    atlas = torch.randint(256, (channels, 3, 21, 34), dtype=torch.uint8)
    colours = torch.randn(3, channels, channels + 1) / 2
    linear = torch.randn(3, 2, 2) / 2
    warps = torch.cat((linear, -linear @ torch.tensor([[70.0], [9]])), dim=2)
    corners = torch.tensor([[-32.0, -19], [0, -19], [-32, 0], [0, 0]]).expand(3, 4, 2)
    return atlas, colours, warps, torch.cat((corners, torch.randint(3, (3, 4, 1))), dim=2), 19, 141


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_mosaics_equal_torchs_grid_sample(channels):
    arguments = mosaics(channels)
    expected = reference.render_mosaics(*arguments)
    torch.testing.assert_close(render_mosaics(*arguments), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_a_wild_mosaic_reads_only_the_atlas(value):
    atlas, colours, warps, quadrants, *size = mosaics(4)
    warps[0, 0, 0] = quadrants[1] = value
    images = render_mosaics(atlas, colours, warps, quadrants, *size)
    assert -1e-6 <= images.min() <= images.max() <= 1 + 1e-6


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 200, 65), (1, 8), (0, 64), (33, 4 * 37)])
def test_mean_bins_equals_a_softmax(shape, dtype):
    logits = (torch.randn(shape) * 30 * torch.rand(*shape[:-1], 1) + 100).to(dtype)
    bins = shape[-1] // 4
    probabilities = logits[..., : 4 * bins].double().unflatten(-1, (4, bins)).softmax(-1)
    expected = probabilities @ torch.arange(bins).double()
    torch.testing.assert_close(mean_bins(logits), expected.float())


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalising_is_as_near_float64_as_torch_is(dtype):
    torch.manual_seed(0)
    shapes = [(16, 144), (37, 5), (1, 9), (48, 48), (19, 70), (3, 3)]
    matrices = [torch.randn(1, *shape) for shape in shapes]
    matrices[-1].zero_()
    flat = torch.cat([matrix.flatten() for matrix in matrices])
    scales = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    orthogonalise_(flat, *zip(*shapes, strict=True), scales, *ITERATION, dtype == torch.bfloat16)
    results = flat.split([matrix.numel() for matrix in matrices])
    for matrix, result, scale in zip(matrices, results, scales, strict=True):
        exact = orthogonalise(matrix.double()).flatten()
        torchs_error = orthogonalise(matrix.to(dtype)).flatten().double().dist(exact)
        limit = max(torchs_error, TOLERANCES[dtype] * exact.norm())
        assert (result.double() / scale).dist(exact) <= limit


def test_the_losss_softplus_equals_torchs():
    logits = torch.cat((torch.linspace(-30, 30, 121), torch.tensor([-1e4, 1e4]))).requires_grad_()
    ours, exact = loss._softplus(logits), functional.softplus(logits.double())
    torch.testing.assert_close(ours.double(), exact, rtol=1e-6, atol=1e-7)
    (grad,) = torch.autograd.grad(ours.sum(), logits)
    torch.testing.assert_close(grad, logits.sigmoid(), rtol=1e-6, atol=0)


def test_they_keep_the_rules_of_torch_ops():
    torch.library.opcheck(torch.ops.ivyolo._render_mosaics.default, mosaics(3))
    torch.library.opcheck(torch.ops.ivyolo._mean_bins.default, (torch.randn(3, 9),))
    torch.library.opcheck(orthogonalise_, (torch.randn(6), [2], [3], [1.0], *ITERATION, False))


def test_bad_arguments_are_refused():
    atlas, colours, *others = mosaics(3)
    with pytest.raises(ValueError, match="colours has shape"):
        render_mosaics(atlas, colours[:2], *others)
    with pytest.raises(ValueError, match="sides must be"):
        render_mosaics(atlas[..., :1], colours, *others)
    with pytest.raises(ValueError, match="logits has shape"):
        mean_bins(torch.ones(5, 3))
    with pytest.raises(ValueError, match="flat has shape"):
        orthogonalise_(torch.ones(5), [2], [3], [1.0], *ITERATION, False)
