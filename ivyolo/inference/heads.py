"""The ends of the detection heads at inference: scores at every anchor, boxes only on request."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivyolo.inference.engine import Output
from ivyolo.model.head import Head, by_anchor, decode
from ivyolo.ops import _native, tuning
from ivyolo.ops import heads as kernels
from ivyolo.ops._backend import current_backend, use_kernel
from ivyolo.ops._hooks import has_hooks


def are_standard(heads: Sequence[Any]) -> bool:
    """Whether ``heads`` end as :class:`Head` builds them, which :class:`HeadEnds` relies on."""
    if not all(type(head) is Head and not has_hooks(head) for head in heads):
        return False
    for convs in ([head.classes for head in heads], [head.box for head in heads]):
        for conv in convs:
            if type(conv) is not nn.Conv2d or has_hooks(conv) or conv.bias is None:
                return False
            if conv.weight.shape != (*convs[0].weight.shape[:2], 1, 1) or conv.groups != 1:
                return False
    return True


class HeadEnds:
    """The last 1x1 convolutions of ``heads``, with the sigmoid and the box decoding.

    They run in float32: in 16 bits scores would tie and boxes would be coarse. On a GPU each is
    one kernel, and the torch form here is its reference.
    """

    def __init__(self, heads: Sequence[Any], strides: Sequence[int]) -> None:
        self._class_weight = torch.stack([head.classes.weight.flatten(1) for head in heads])
        self._class_bias = torch.stack([head.classes.bias for head in heads])
        self._box_weight = torch.stack([head.box.weight.flatten(1) for head in heads])
        self._box_bias = torch.stack([head.box.bias for head in heads])
        self._finest_stride = strides[0]

    def __call__(
        self, class_features: list[Tensor], box_features: list[Tensor], anchors: Tensor
    ) -> Output:
        """Each list has a map for each level."""
        boxes_at = functools.partial(self._boxes, box_features, anchors)
        return Output(self._scores(class_features), boxes_at)

    def _scores(self, features: list[Tensor]) -> Tensor:
        weight, bias = self._class_weight, self._class_bias

        def with_torch() -> Tensor:
            logits = [
                functional.linear(x.permute(0, 2, 3, 1).flatten(1, 2).float(), *parameters)
                for x, *parameters in zip(features, weight, bias, strict=True)
            ]
            return torch.cat(logits, dim=1).sigmoid_()

        def with_kernel() -> Tensor:
            return kernels.class_scores(features, weight, bias)

        return _run_best("class scores", features, weight, with_torch, with_kernel)

    def _boxes(self, features: list[Tensor], anchors: Tensor, chosen: Tensor) -> Tensor:
        weight, bias = self._box_weight, self._box_bias

        def with_torch() -> Tensor:
            # Each chosen anchor goes through every level's weights, and keeps its own level's.
            x = by_anchor(features).take_along_dim(chosen[..., None], dim=1).float()
            logits = functional.linear(x, weight.flatten(0, 1), bias.flatten())
            points = anchors[chosen]
            level = (points[..., 2] / self._finest_stride).log2().round().long()
            logits = logits.unflatten(-1, bias.shape).take_along_dim(level[..., None, None], dim=2)
            return decode(logits[:, :, 0], points)

        def with_kernel() -> Tensor:
            return kernels.decode_boxes(features, weight, bias, anchors, chosen)

        return _run_best("box decoding", features, weight, with_torch, with_kernel)


def _run_best(
    kind: str,
    features: list[Tensor],
    weight: Tensor,
    with_torch: Callable[[], Tensor],
    with_kernel: Callable[[], Tensor],
) -> Tensor:
    finest = features[0]
    if not (_native.on_gpu(finest) and use_kernel(finest)):
        return with_torch()
    if current_backend() == "fused":
        return with_kernel()
    pixels = tuning.size_class(finest[:, 0].numel())
    key = f"{kind}: weights {list(weight.shape)}, {pixels} pixels, {finest.dtype}"
    paths = {tuning.TORCH: lambda: [with_torch()], "fused": lambda: [with_kernel()]}
    return tuning.run_best(finest.device, key, paths, tuning.TOLERANCES[torch.float32])[0]
