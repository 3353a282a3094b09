"""A small call of each kernel, and its comparison with the reference."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ivyolo import ops
from ivyolo._support.float32 import exact_float32
from ivyolo.imaging.preparation import network_input
from ivyolo.inference.calibration import activation_ranges
from ivyolo.inference.engine import Limits
from ivyolo.inference.heads import HeadEnds
from ivyolo.inference.plan.engine import PlanEngine, ReferenceEngine
from ivyolo.inference.plan.tracing import Traceable
from ivyolo.model import IVYOLO, ModelConfig
from ivyolo.model.head import Head
from ivyolo.ops import _cpu_conv, _native, tuning
from ivyolo.ops._backend import current_backend
from ivyolo.ops.anchors import anchor_points
from ivyolo.ops.folded_conv import FoldedConv, has_conv_kernel
from ivyolo.ops.norm import norm_silu

CONVOLUTION = "convolution for inference"
_PLAN_DTYPES = torch.float32, torch.bfloat16, torch.uint8


class Check(NamedTuple):
    """A call of an op, and the arguments by which it is differentiated."""

    name: str
    function: Callable[..., Any]
    inputs: tuple[Tensor, ...] = ()

    def results(self) -> list[Tensor]:
        """The outputs, then the gradients of half their squares."""
        inputs = [tensor.detach().requires_grad_() for tensor in self.inputs]
        outputs = tree_leaves(self.function(*inputs))
        if not inputs:
            return outputs
        grads = torch.autograd.grad(outputs, inputs, [output.detach() for output in outputs])
        return [tensor.detach() for tensor in (*outputs, *grads)]

    def fault(self, tolerance: float) -> str | None:
        """What the kernel raises or how it differs from the reference, or None if it agrees."""
        with ops.use_backend("reference"), exact_float32():
            expected = self.results()
        with ops.use_backend("fused"), exact_float32():
            return tuning.fault_of(self.results, expected, tolerance)


def layer_checks(
    device: torch.device,
    dtype: torch.dtype,
    layout: torch.memory_format,
    size: tuple[int, int] = (9, 11),
) -> list[Check]:
    """A check of each layer op that has a kernel for this dtype and layout."""
    generator = torch.Generator().manual_seed(0)

    def random_map(channels: int, height: int, width: int) -> Tensor:
        values = torch.randn(2, channels, height, width, generator=generator)
        return values.to(device, dtype).contiguous(memory_format=layout)

    def random_vector(length: int) -> Tensor:
        return torch.rand(length, generator=generator).to(device)

    def fusion(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        return ops.weighted_fusion((first, second), weights)

    a, b, c = (random_map(96, *size) for _ in range(3))
    weights = random_vector(2)
    gates = [random_vector(12) for _ in range(4)]
    checks = [
        Check("weighted_fusion", fusion, (a, b, weights)),
        Check("cross_fusion", ops.cross_fusion, (a, b, c, weights)),
        Check("pyramid_max_pool", ops.pyramid_max_pool, (a,)),
        Check("shuffle_attention", functools.partial(ops.shuffle_attention, groups=4), (a, *gates)),
    ]
    if layout != torch.channels_last:
        return checks

    norm = nn.BatchNorm2d(96).to(device, torch.promote_types(dtype, torch.float32))
    checks.append(Check("batch norm with SiLU", lambda x: norm_silu(x, norm), (a,)))
    if has_conv_kernel(device, dtype):
        weight = torch.randn(96, 112, 3, 3, generator=generator).div(32).to(device, dtype)
        conv = FoldedConv(weight, random_vector(96), stride=1)
        checks.append(Check(CONVOLUTION, lambda: conv(a, b[:, 16:32], residual=c)))
    if not _native.on_gpu(a) and has_conv_kernel(device, dtype):
        block = ops.Conv(96, 32, 3)

        def train(x: Tensor) -> Tensor:
            with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                return block(x)

        checks.append(Check("Conv in training", train, (a,)))
    if _native.on_gpu(a) and dtype != torch.float64:
        features = [random_map(32, size[0] * scale, size[1] * scale) for scale in (2, 1)]
        checks.append(_heads_check(features))
    return checks


def _heads_check(features: list[Tensor]) -> Check:
    device = features[0].device
    strides = 16, 32
    config = ModelConfig(["a", "b", "c"], rotated=True)
    heads = [Head(32, stride, config).to(device).requires_grad_(False) for stride in strides]
    for head in heads:
        head.box.weight[-1] = head.box.weight[0]  # the angle's weights start at zero
    image_size = [side * strides[-1] for side in features[-1].shape[2:]]
    anchors = anchor_points(image_size, strides, device)
    chosen = torch.arange(0, len(anchors), 3, device=device).expand(2, -1)

    def scores_and_boxes() -> tuple[Tensor, Tensor]:
        output = HeadEnds(heads, strides)(features, features, anchors)
        return output.scores, output.decode(chosen)

    return Check("class scores and box decoding", scores_and_boxes)


def plan_checks() -> dict[torch.dtype, Check]:
    """A check of the Detector's CPU plan for each dtype of maps that it has kernels for here."""
    dtypes = [dtype for dtype in _PLAN_DTYPES if _cpu_conv.supports(dtype)]
    if not dtypes:
        return {}
    image_size = 64
    packed = torch.randint(256, (1, image_size, image_size, 4), dtype=torch.uint8)
    model = _responsive_network(network_input(packed, image_size, torch.float32))
    network = Traceable(model)
    ranges = activation_ranges(model, packed.numpy(), image_size)
    every_box = Limits(confidence=0.0, iou=1.0, max_detections=1000)

    def detect(dtype: torch.dtype) -> list[Tensor]:
        own_ranges = ranges if dtype == torch.uint8 else None
        engine = ReferenceEngine(network, image_size, own_ranges)
        if current_backend() != "reference":
            engine = PlanEngine(network, image_size, dtype, own_ranges)
        # NMS has its own check, and its reference would take long on so many boxes.
        with ops.use_backend("auto"):
            selection = engine(packed, every_box)
        # Nearly equal scores may rank either way, so each quantity is sorted by itself.
        return [x.sort().values for x in (selection.scores[0].logit(), *selection.boxes[0].T)]

    name = "the Detector's plan"
    return {dtype: Check(name, functools.partial(detect, dtype)) for dtype in dtypes}


@torch.no_grad()
def _responsive_network(images: Tensor) -> IVYOLO:
    """A random network whose outputs depend on its input, as a new one's barely do."""
    model = IVYOLO(ModelConfig(["object"]))
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    for head in model.heads:
        head.get_parameter("classes.weight").normal_(std=0.5)
        head.get_parameter("box.weight").normal_(std=0.5)
    images = torch.cat((images, images.flip(2)))
    model(images[:, :3], images[:, 3:])
    for norm in norms:
        norm.get_buffer("running_var").mul_(1.5).add_(0.01)  # so rounding errors do not grow
    return model.eval()


def box_checks(device: torch.device) -> list[Check]:
    """A check of each box op."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device)

    def random_boxes(*shape: int, smallest: float = 4) -> Tensor:
        centres = uniform(*shape, 2) * 64
        return torch.cat((centres, uniform(*shape, 2) * 20 + smallest, uniform(*shape, 1) * 6), -1)

    image_size = 64, 64
    strides = 4, 8, 16, 32
    centres = anchor_points(image_size, strides, device)[:, :2].expand(2, -1, -1)
    count = centres.shape[1]
    boxes = random_boxes(2, count)
    scores = uniform(2, count, 3)
    labels = (uniform(2, count) * 3).long()
    # The CUDA kernel takes 2,048 boxes at a time. These are crowded, so that few are kept.
    crowd, crowd_scores = random_boxes(2500, smallest=20), uniform(2500)

    def padded_nms() -> tuple[Tensor, Tensor]:
        return ops.nms_rotated_padded(
            boxes, scores[..., 0], 0.3, labels, score_threshold=0.2, max_detections=50
        )

    def assign() -> ops.Assignment:
        predicted = torch.cat((centres, boxes[..., 2:]), dim=-1)
        targets, target_labels = boxes[:, :9], labels[:, :9] - 1
        return ops.assign_labels(scores, predicted, targets, target_labels, image_size, strides)

    moved = boxes[0] + uniform(count, 5)
    return [
        Check("box_iou_rotated", lambda: ops.box_iou_rotated(boxes[0], boxes[1])),
        Check("paired_box_iou_rotated", ops.paired_box_iou_rotated, (boxes[0], moved)),
        Check("nms_rotated", lambda: ops.nms_rotated(crowd, crowd_scores, 0.3)),
        Check("nms_rotated_padded", padded_nms),
        Check("assign_labels", assign),
    ]
