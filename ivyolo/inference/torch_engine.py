"""The network in PyTorch."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ivyolo.allocator import expect_large_blocks
from ivyolo.inference.engine import Engine, Limits, Output, Selection
from ivyolo.inference.graphs import GraphCache
from ivyolo.model import IVYOLO
from ivyolo.model.head import by_anchor, decode
from ivyolo.ops import _native
from ivyolo.ops.anchors import anchor_points
from ivyolo.ops.folding import fold_in_place


def _class_logits(head: Any, x: Tensor) -> Tensor:
    features = head.class_features(x).permute(0, 2, 3, 1).flatten(1, 2).float()
    return functional.linear(features, head.classes.weight.flatten(1), head.classes.bias)


class TorchEngine(Engine):
    def __init__(
        self, model: IVYOLO, image_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.names, self.rotated = model.config.names, model.config.rotated
        self.image_size, self.device, self.dtype = image_size, device, dtype
        if device.type == "cpu":
            expect_large_blocks()
        self._model = fold_in_place(copy.deepcopy(model).to(device, torch.float32), dtype)
        self._heads: list[Any] = list(self._model.heads)
        # The box branches' last convolutions, side by side, to run on the candidates alone.
        self._box_weight = torch.cat([head.box.weight.flatten(1) for head in self._heads])
        self._box_bias = torch.cat([head.box.bias for head in self._heads])
        strides = model.config.strides
        # Never dropped, since graphs read them. The long side is fixed, so the sizes are few.
        self._anchors = functools.cache(lambda size: anchor_points(size, strides, device))
        capturable = device.type == "cuda" and not _native.problem("cuda", device.index)
        self._graphs = GraphCache(self.detect, device) if capturable else None

    def __call__(self, packed: Tensor, limits: Limits) -> Selection:
        return self._graphs(packed, limits) if self._graphs else super().__call__(packed, limits)

    def network(self, images: Tensor) -> Output:
        maps = self._model.features(images[:, :3], images[:, 3:])
        levels = list(zip(self._heads, maps, strict=True))
        # The logits are float32: in 16 bits scores would tie and sides would be coarse.
        logits = torch.cat([_class_logits(head, x) for head, x in levels], dim=1)
        features = by_anchor([head.box_features(x) for head, x in levels])
        anchors = self._anchors(images.shape[2:])
        return Output(logits.sigmoid_(), functools.partial(self._decode, features, anchors))

    def _decode(self, features: Tensor, anchors: Tensor, chosen: Tensor) -> Tensor:
        anchors = anchors[chosen]
        features = features.take_along_dim(chosen[..., None], dim=1).float()
        logits = functional.linear(features, self._box_weight, self._box_bias)
        level = (anchors[..., 2] / self._model.config.strides[0]).log2().round().long()
        by_level = logits.unflatten(-1, (len(self._heads), -1))
        return decode(by_level.take_along_dim(level[..., None, None], dim=2)[:, :, 0], anchors)
