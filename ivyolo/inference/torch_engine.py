"""The network in PyTorch: for GPUs, and for CPUs that have no tuned kernel."""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ivyolo.allocator import expect_large_blocks
from ivyolo.inference.engine import Engine, Limits, Output, Selection
from ivyolo.inference.graphs import GraphRunner
from ivyolo.inference.heads import HeadEnds, are_standard
from ivyolo.model import IVYOLO
from ivyolo.model.head import decode
from ivyolo.model.mobilenet import ConvNorm
from ivyolo.ops.anchors import anchor_points
from ivyolo.ops.folded_conv import has_conv_kernel
from ivyolo.ops.folding import fold_in_place


class TorchEngine(Engine):
    """Runs a folded copy of ``model``. Layers that are not ivyolo's run under autocast."""

    def __init__(
        self, model: IVYOLO, image_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.names = model.config.names
        self.rotated = model.config.rotated
        self.image_size = image_size
        self.device = device
        self.dtype = dtype
        if device.type == "cpu":
            expect_large_blocks()

        self._model = _folded(model, device, dtype)
        self._heads: list[Any] = list(self._model.heads)
        strides = model.config.strides
        self._head_ends = HeadEnds(self._heads, strides) if are_standard(self._heads) else None
        self._needs_autocast = dtype != torch.float32 and self._has_foreign_layers()
        # Never evicted, since graphs read them. The long side is fixed, so the sizes are few.
        self._anchors = functools.cache(lambda size: anchor_points(size, strides, device))
        self._runner = None
        if device.type == "cuda":
            weights = sum(parameter.numel() for parameter in model.parameters())
            self._runner = GraphRunner(device, f"{weights} weights, size {image_size}, {dtype}")

    def stack(self, images: Sequence[np.ndarray]) -> Tensor:
        """For a GPU the batch is made in pinned memory, by all of torch's threads."""
        if self._runner is None:
            return super().stack(images)
        shape = len(images), *images[0].shape
        batch = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        for slot, image in zip(batch, images, strict=True):
            slot.copy_(torch.from_numpy(image))
        return batch

    def __call__(self, packed: Tensor, limits: Limits) -> Selection:
        if self._runner is None:
            return super().__call__(packed, limits)
        return self._runner.start(self.detect, packed, limits)()

    def map(self, batches: Iterable[Tensor], limits: Limits) -> Iterator[Selection]:
        """On a GPU, each batch is read and uploaded while the one before it runs."""
        if self._runner is None:
            yield from super().map(batches, limits)
            return
        wait_for_previous = None
        for packed in batches:
            wait = self._runner.start(self.detect, packed, limits)
            if wait_for_previous:
                yield wait_for_previous()
            wait_for_previous = wait
        if wait_for_previous:
            yield wait_for_previous()

    def network(self, images: Tensor) -> Output:
        visible, infrared = images[:, :3], images[:, 3:]
        if self._head_ends is None:
            with self._autocast():
                predictions = self._model(visible, infrared)

            def boxes_at(chosen: Tensor) -> Tensor:
                logits = predictions.box_logits.take_along_dim(chosen[..., None], dim=1)
                return decode(logits, predictions.anchors[chosen])

            return Output(predictions.class_logits.float().sigmoid(), boxes_at)

        with self._autocast():
            levels = list(zip(self._heads, self._model.features(visible, infrared), strict=True))
            class_features = [head.class_features(x) for head, x in levels]
            box_features = [head.box_features(x) for head, x in levels]
        return self._head_ends(class_features, box_features, self._anchors(images.shape[2:]))

    def _autocast(self) -> torch.autocast:
        # Autocast's cache of weights would not outlive a graph's capture.
        dtype = self.dtype if self._needs_autocast else None
        return torch.autocast(self.device.type, dtype, self._needs_autocast, cache_enabled=False)

    def _has_foreign_layers(self) -> bool:
        """Whether a layer will run whose dtype folding has not set."""
        ends = [] if self._head_ends is None else self._heads
        run_in_float32 = {conv for head in ends for conv in (head.classes, head.box)}
        return not all(
            type(layer).__module__.startswith("ivyolo.")
            or type(layer) in (nn.Sequential, nn.ModuleList, nn.Identity)
            or layer in run_in_float32
            for layer in self._model.modules()
        )


def _folded(model: IVYOLO, device: torch.device, dtype: torch.dtype) -> IVYOLO:
    model = copy.deepcopy(model).to(device, torch.float32)
    model = fold_in_place(model, dtype, blends=has_conv_kernel(device, dtype))
    for layer in model.modules():
        if isinstance(layer, ConvNorm):
            layer.to(dtype)  # once, where autocast would cast the weights on each call
    return model
