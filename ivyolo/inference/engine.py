"""The steps that every engine shares: preparation before the network, and selection after it."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivyolo import ops
from ivyolo.imaging.preparation import network_input

_CANDIDATES_PER_DETECTION = 10
_FEWEST_CANDIDATES = 3000


class Limits(NamedTuple):
    confidence: float
    iou: float
    max_detections: int

    @property
    def max_candidates(self) -> int:
        """How many of an image's best (anchor, class) pairs go to NMS."""
        return max(_FEWEST_CANDIDATES, _CANDIDATES_PER_DETECTION * self.max_detections)


class Selection(NamedTuple):
    """The boxes that NMS kept in a batch, best first, in the network's pixels."""

    boxes: Tensor  # [B, D, 5] float32
    scores: Tensor  # [B, D] float32
    labels: Tensor  # [B, D] int64, and -1 in the padding rows
    candidate_counts: Tensor  # [B] int64: the (anchor, class) pairs above the confidence

    def cpu(self) -> "Selection":
        return Selection._make(tensor.cpu() for tensor in self)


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

    def detect(self, packed: Tensor, limits: Limits) -> Selection:
        """As ``__call__``, with both ends on the device."""
        return select(self.network(self.prepare(packed)), limits)

    def __call__(self, packed: Tensor, limits: Limits) -> Selection:
        """Detect in packed uint8 images ``[B, H, W, 4]``. Both ends are on the CPU."""
        return self.detect(packed.to(self.device), limits).cpu()


def select(output: Output, limits: Limits) -> Selection:
    """Decode the best pairs of anchor and class, and thin them by NMS. A GPU never waits here."""
    classes, scores = output.scores.shape[2], output.scores.flatten(1)
    count = min(limits.max_candidates, scores.shape[1])
    candidate_counts = (scores > limits.confidence).count_nonzero(1)
    if scores.is_cpu:
        count = max(1, min(count, int(candidate_counts.max())))
    # In the anchors' order, so that ties fall the same way in any batch.
    chosen = scores.topk(count, sorted=False).indices.sort().values
    scores, labels, boxes = (
        scores.gather(1, chosen),
        chosen % classes,
        output.decode(chosen // classes),
    )
    kept, _ = ops.nms_rotated_padded(
        boxes,
        scores,
        limits.iou,
        labels,
        score_threshold=limits.confidence,
        max_detections=min(limits.max_detections, count),
    )
    rows = kept.clamp(min=0)
    return Selection(
        boxes=boxes.take_along_dim(rows[..., None], dim=1),
        scores=scores.gather(1, rows),
        labels=labels.gather(1, rows).where(kept >= 0, -1),
        candidate_counts=candidate_counts,
    )
