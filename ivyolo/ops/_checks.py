"""What each op demands of its arguments. The kernels rely on these and check nothing again."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ivyolo.ops._tensors import acc_dtype

FLOATS = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})
LARGEST_KERNEL_SIZE = 31
LARGEST_SIDE = 1 << 15


def tensor(
    name: str,
    value: Tensor,
    beside: Tensor | None = None,
    shape: Sequence[int] | None = None,
    dtypes: frozenset[torch.dtype] = FLOATS,
) -> None:
    """``value`` is a tensor of one of ``dtypes``, of ``shape``, on the device of ``beside``."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
        raise TypeError(f"{name} has dtype {value.dtype}, but must have one of: {allowed}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}, but must be on {beside.device}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have {list(shape)}")


def like(name: str, value: Tensor, model: Tensor) -> None:
    tensor(name, value, model, model.shape)
    if value.dtype != model.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, but must have {model.dtype}")


def on_cpu(name: str, value: Tensor, dtypes: frozenset[torch.dtype]) -> None:
    tensor(name, value, dtypes=dtypes)
    if not value.is_cpu:
        raise ValueError(f"{name} is on {value.device}, but this kernel runs on the CPU only")


def feature_map(name: str, x: Tensor) -> None:
    tensor(name, x)
    if x.dim() != 4:
        raise ValueError(f"{name} has shape {list(x.shape)}, but must have [N, C, H, W]")


def epsilon(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")


def weighted_fusion(inputs: Sequence[Tensor], weights: Tensor, eps: float) -> None:
    if not 2 <= len(inputs) <= 4:
        raise ValueError(f"inputs must hold 2 to 4 tensors, not {len(inputs)}")
    tensor("inputs[0]", inputs[0])
    for index in range(1, len(inputs)):
        like(f"inputs[{index}]", inputs[index], inputs[0])
    tensor("weights", weights, inputs[0], (len(inputs),))
    epsilon(eps)


def cross_fusion(
    visible: Tensor, infrared: Tensor, top_down: Tensor, weights: Tensor, eps: float
) -> None:
    tensor("visible", visible)
    like("infrared", infrared, visible)
    like("top_down", top_down, visible)
    tensor("weights", weights, visible, (2,))
    epsilon(eps)


def kernel_size(size: int) -> None:
    if not 1 <= size <= LARGEST_KERNEL_SIZE or size % 2 != 1:
        raise ValueError(f"kernel_size must be odd, from 1 to {LARGEST_KERNEL_SIZE}, not {size}")


def pyramid_max_pool(x: Tensor, size: int) -> None:
    feature_map("x", x)
    kernel_size(size)


def attention_width(channels: int, groups: int) -> int:
    """The length of shuffle attention's parameters."""
    if groups < 1 or channels < 1 or channels % (2 * groups):
        raise ValueError(
            f"groups is {groups}, but twice that must divide the {channels} channels of x"
        )
    return channels // (2 * groups)


def shuffle_attention(x: Tensor, parameters: Sequence[Tensor], groups: int, eps: float) -> None:
    feature_map("x", x)
    shape = (attention_width(x.shape[1], groups),)
    names = ("channel_weight", "channel_bias", "spatial_weight", "spatial_bias")
    for index, name in enumerate(names):
        tensor(name, parameters[index], x, shape)
    epsilon(eps)


def batch_norm_silu(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    feature_map("x", x)
    if x.numel() == 0:
        raise ValueError(f"x has shape {list(x.shape)}, which leaves nothing to normalise")
    tensor("weight", weight, x, x.shape[1:2])
    tensor("bias", bias, x, x.shape[1:2])
    epsilon(eps)


def boxes(name: str, value: Tensor, form: str, dimensions: range) -> None:
    """``value`` holds boxes, and has a number of dimensions in that range. ``form`` shows both."""
    tensor(name, value)
    if value.dim() not in dimensions or value.shape[-1] != 5:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have {form}")


def _are_cpu_floats(first: Tensor, second: Tensor) -> bool:
    """With a test of the shapes, this passes the usual call of a box op in a third of the time.

    On ten boxes the full checks take longer than the kernel. They decide all that this does not.
    """
    return (
        type(first) is type(second) is Tensor
        and first.dtype is second.dtype is torch.float32
        and first.is_cpu
        and second.is_cpu
    )


def _second_boxes(boxes1: Tensor, boxes2: Tensor, shape: Sequence[int]) -> None:
    tensor("boxes2", boxes2, boxes1, shape)
    if acc_dtype(boxes2) != acc_dtype(boxes1):
        raise TypeError(f"boxes2 has dtype {boxes2.dtype}, but boxes1 has {boxes1.dtype}")


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> tuple[int, ...]:
    """Returns the shape of the result."""
    if _are_cpu_floats(boxes1, boxes2):
        shape1, shape2 = boxes1.shape, boxes2.shape
        if len(shape1) == len(shape2) == 2 and shape1[1] == shape2[1] == 5:
            return shape1[0], shape2[0]
    boxes("boxes1", boxes1, "[..., N, 5]", range(2, 64))
    boxes("boxes2", boxes2, "[..., M, 5]", range(2, 64))
    _second_boxes(boxes1, boxes2, boxes1.shape[:-2] + boxes2.shape[-2:])
    return *boxes1.shape[:-1], boxes2.shape[-2]


def paired_box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> tuple[int, ...]:
    """Returns the shape of the result."""
    if _are_cpu_floats(boxes1, boxes2):
        shape = boxes1.shape
        if len(shape) == 2 and shape[1] == 5 and boxes2.shape == shape:
            return (shape[0],)
    boxes("boxes1", boxes1, "[..., 5]", range(1, 64))
    _second_boxes(boxes1, boxes2, boxes1.shape)
    return boxes1.shape[:-1]


def _scored(candidates: Tensor, scores: Tensor, threshold: float, labels: Tensor | None) -> None:
    shape = candidates.shape[:-1]
    tensor("scores", scores, candidates, shape)
    if labels is not None:
        tensor("labels", labels, candidates, shape, INTEGERS)
    if not 0 <= threshold <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, not {threshold}")


def nms_rotated(
    candidates: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None
) -> None:
    if labels is None and _are_cpu_floats(candidates, scores) and 0 <= iou_threshold <= 1:
        shape = scores.shape
        if len(shape) == 1 and candidates.shape == (shape[0], 5):
            return
    boxes("boxes", candidates, "[N, 5]", range(2, 3))
    _scored(candidates, scores, iou_threshold, labels)


def nms_rotated_padded(
    candidates: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None,
    score_threshold: float,
    max_detections: int,
) -> None:
    boxes("boxes", candidates, "[B, N, 5]", range(3, 4))
    _scored(candidates, scores, iou_threshold, labels)
    if math.isnan(score_threshold):
        raise ValueError("score_threshold must be a number, not NaN")
    if max_detections < 0:
        raise ValueError(f"max_detections must not be negative, but is {max_detections}")


def pick_anchors(
    scores: Tensor,
    predicted: Tensor,
    targets: Tensor,
    labels: Tensor,
    image_size: Sequence[int],
    strides: Sequence[int],
    top_k: int,
) -> None:
    if not strides or strides[0] < 1 or any(b != 2 * a for a, b in pairwise(strides)):
        raise ValueError(f"strides must double from each to the next, not {list(strides)}")
    if len(image_size) != 2 or any(
        not strides[-1] <= side <= LARGEST_SIDE or side % strides[-1] for side in image_size
    ):
        raise ValueError(
            f"image_size must be two multiples of {strides[-1]}, each at most {LARGEST_SIDE},"
            f" not {list(image_size)}"
        )
    if not 1 <= top_k <= 32:
        raise ValueError(f"top_k must be from 1 to 32, not {top_k}")
    boxes("targets", targets, "[B, M, 5]", range(3, 4))
    anchors = sum(image_size[0] // stride * (image_size[1] // stride) for stride in strides)
    tensor("boxes", predicted, targets, (targets.shape[0], anchors, 5))
    tensor("scores", scores, targets)
    tensor("scores", scores, shape=(targets.shape[0], anchors, *scores.shape[-1:]))
    tensor("labels", labels, targets, targets.shape[:2], INTEGERS)
