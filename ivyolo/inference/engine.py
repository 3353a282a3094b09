"""The steps that every engine shares: preparation before the network, and selection after it."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivyolo import ops
from ivyolo.data.preparation import network_input

_CANDIDATES_PER_DETECTION = 10
_FEWEST_CANDIDATES = 3000


class Limits(NamedTuple):
    confidence: float
    iou: float
    max_detections: int


class Output(NamedTuple):
    scores: Tensor  # [B, A, classes] float32
    decode: Callable[[Tensor], Tensor]  # the boxes [B, K, 5] at anchors [B, K]


class Engine(abc.ABC):
    names: Sequence[str]
    rotated: bool
    image_size: int
    device: torch.device
    dtype: torch.dtype

    @abc.abstractmethod
    def network(self, images: Tensor) -> Output:
        """Run on what ``prepare`` gave."""

    def prepare(self, packed: Tensor) -> Tensor:
        return network_input(packed, self.image_size, self.dtype)

    def detect(self, packed: Tensor, limits: Limits) -> Tensor:
        """As ``__call__``, with both ends on the device."""
        return select(self.network(self.prepare(packed)), limits)

    def __call__(self, packed: Tensor, limits: Limits) -> Tensor:
        """From uint8 ``[B, H, W, 4]`` to ``[B, D, 7]``: box, score, and label or -1 for padding."""
        return self.detect(packed.to(self.device), limits).cpu()


def select(output: Output, limits: Limits) -> Tensor:
    """Decode the best pairs of anchor and class, and thin them by NMS. A GPU never waits here."""
    classes, scores = output.scores.shape[2], output.scores.flatten(1)
    most = max(_FEWEST_CANDIDATES, _CANDIDATES_PER_DETECTION * limits.max_detections)
    count = min(most, scores.shape[1])
    if scores.is_cpu:
        count = max(1, min(count, int((scores > limits.confidence).count_nonzero(1).max())))
    # In the anchors' order, so that ties fall the same way in any batch.
    chosen = scores.topk(count, sorted=False).indices.sort().values
    scores, labels, boxes = (
        scores.gather(1, chosen),
        chosen % classes,
        output.decode(chosen // classes),
    )
    kept, _ = ops.nms_rotated_padded(
        *(boxes, scores, limits.iou, labels),
        score_threshold=limits.confidence,
        max_detections=min(limits.max_detections, count),
    )
    rows = torch.cat((boxes, scores[..., None], labels[..., None].float()), dim=-1)
    return rows.take_along_dim(kept.clamp(min=0)[..., None], dim=1).where(kept[..., None] >= 0, -1)
