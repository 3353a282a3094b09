import pytest
import torch

from ivyolo import IVYOLO, InputError, ModelConfig, ops
from ivyolo.model.config import DEFAULT_BINS as BINS
from ivyolo.model.head import decode

NAMES = ["car", "truck", "bus", "van", "freight car"]


@pytest.mark.parametrize(
    ("scale", "least", "most"), [("n", 2e6, 2.15e6), ("s", 4e6, 4.31e6), ("m", 1e7, 2e7)]
)
def test_sizes(scale, least, most):
    model = IVYOLO(ModelConfig(NAMES, scale, rotated=True))
    assert least < sum(parameter.numel() for parameter in model.parameters()) < most


@pytest.mark.parametrize(
    "switch",
    [
        {},
        {"bi_fusion": False},
        {"shuffle_spp": False},
        {"p2": False},
        {"cameras": "infrared"},
        {"cameras": "visible"},
    ],
)
def test_every_parameter_learns_and_each_camera_counts_as_asked(switch):
    model = IVYOLO(ModelConfig(NAMES, **switch))
    images = [torch.rand(2, channels, 64, 96, requires_grad=True) for channels in (3, 1)]
    out = model(*images)
    assert out.boxes().shape == (2, 126 + 384 * model.config.p2, 5)
    assert (out.boxes()[..., 4] == 0).all()
    (out.class_logits.square().mean() + out.box_logits.square().mean()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    for image, camera in zip(images, ("visible", "infrared"), strict=True):
        assert (image.grad is not None) == (model.config.cameras in ("both", camera))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_fused_and_reference_agree_within_float32_rounding(layout, device):
    model = IVYOLO(ModelConfig(NAMES, rotated=True)).to(device, memory_format=layout)
    images = [torch.rand(2, channels, 128, 96, device=device) for channels in (3, 1)]
    weights = torch.randn(2, 1020, 5 + 65, device=device)

    def run(backend, dtype):
        with ops.use_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            out = torch.cat(model.to(dtype)(*(image.to(dtype) for image in images))[:2], dim=-1)
            grads = torch.autograd.grad((out * weights).sum(), list(model.parameters()))
        return out.double(), torch.cat([grad.flatten() for grad in grads]).double()

    exact = run("reference", torch.float64)
    for truth, wide, fused, plain in zip(
        exact,
        run("fused", torch.float64),
        run("fused", torch.float32),
        run("reference", torch.float32),
        strict=True,
    ):
        assert (wide - truth).norm() < 1e-10 * truth.norm()
        assert (fused - truth).norm() < max(3 * (plain - truth).norm(), 1e-5 * truth.norm())


def test_sides_are_measured_along_the_boxs_own_axes():
    logits = torch.full((4, BINS), -1e4)
    logits[range(4), [1, 2, 5, 4]] = 0
    box = decode(
        torch.cat((logits.flatten(), torch.tensor([torch.pi / 2]))), torch.tensor([100.0, 50, 8])
    )
    torch.testing.assert_close(box, torch.tensor([100 - 8, 50 + 16, 48, 48, torch.pi / 2]))


def test_boxes_are_float32_under_autocast():
    logits, anchors = torch.randn(9, 4 * BINS).bfloat16(), torch.tensor([637.3, 637.3, 32])
    with torch.autocast("cpu"):
        boxes = decode(logits, anchors)
    assert torch.equal(boxes, decode(logits.float(), anchors))


def test_mistakes_are_named():
    model = IVYOLO(ModelConfig(NAMES))
    with pytest.raises(ValueError, match=r"visible .* multiples of 32"):
        model(torch.rand(1, 3, 48, 64), torch.rand(1, 1, 48, 64))
    with pytest.raises(ValueError, match="infrared"):
        model(torch.rand(1, 3, 64, 64), torch.rand(1, 3, 64, 64))
    with pytest.raises(InputError, match="scale"):
        ModelConfig(NAMES, "xl")
    with pytest.raises(InputError, match="names"):
        ModelConfig("car")
