"""The steps that every engine shares: preparation before the network, and selection after it."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivyolo import ops
from ivyolo.imaging.preparation import network_input

_CANDIDATES_PER_DETECTION = 10
_MIN_CANDIDATES = 3000


class Limits(NamedTuple):
    """Which of the network's predictions become detections.

    A candidate is an (anchor, class) pair that scores strictly above ``confidence``. That is one
    number, or one for each class, where ``inf`` leaves the class out. NMS drops a candidate that a
    better one overlaps by more than ``iou``: one of its own class, or any if ``class_agnostic``.
    """

    confidence: float | tuple[float, ...]
    iou: float
    max_detections: int
    class_agnostic: bool = False

    @property
    def max_candidates(self) -> int:
        """How many of an image's best candidates go to NMS."""
        return max(_MIN_CANDIDATES, _CANDIDATES_PER_DETECTION * self.max_detections)

    @property
    def max_kept(self) -> int:
        """How many boxes NMS keeps. The one past ``max_detections`` shows that there was a cut."""
        return self.max_detections + 1


class Selection(NamedTuple):
    """The boxes that NMS kept in a batch, best first, in the network's pixels.

    Each image has D rows, at most ``Limits.max_kept``. Padding rows come last.
    """

    boxes: Tensor  # [B, D, 5] float32
    scores: Tensor  # [B, D] float32
    labels: Tensor  # [B, D] int64, and -1 in the padding rows
    candidate_counts: Tensor  # [B] int64, counted before the cap of `Limits.max_candidates`

    def cpu(self) -> "Selection":
        """The same selection on the CPU."""
        return Selection._make(tensor.cpu() for tensor in self)


class Output(NamedTuple):
    """A network's predictions at its A anchors. Boxes are decoded only where they are asked for."""

    scores: Tensor  # [B, A, classes] float32
    decode: Callable[[Tensor], Tensor]  # from anchor indices [B, K] to their boxes [B, K, 5]


class Engine(abc.ABC):
    """Runs a network on one device: from packed images to the boxes that NMS keeps."""

    names: Sequence[str]
    rotated: bool
    image_size: int
    device: torch.device
    dtype: torch.dtype

    @abc.abstractmethod
    def network(self, images: Tensor) -> Output:
        """Run the network on what ``prepare`` gave."""

    def stack(self, images: Sequence[np.ndarray]) -> Tensor:
        """Packed images ``[H, W, 4]`` of one shape, as a contiguous batch for ``__call__``."""
        batch = np.ascontiguousarray(images[0])[None] if len(images) == 1 else np.stack(images)
        return torch.from_numpy(batch)

    def prepare(self, packed: Tensor) -> Tensor:
        """Resize, pad and scale packed images to the network's input ``[B, 4, H, W]``."""
        return network_input(packed, self.image_size, self.dtype)

    def detect(self, packed: Tensor, limits: Limits) -> Selection:
        """As ``__call__``, with the images and the result on the engine's device."""
        return select(self.network(self.prepare(packed)), limits)

    def __call__(self, packed: Tensor, limits: Limits) -> Selection:
        """Detect in packed uint8 images ``[B, H, W, 4]``. Images and result are on the CPU."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.detect(packed.to(self.device), limits).cpu()

    def map(self, batches: Iterable[Tensor], limits: Limits) -> Iterator[Selection]:
        """``__call__`` on each batch, in order. An engine may read ahead to overlap their work."""
        for packed in batches:
            yield self(packed, limits)


def select(output: Output, limits: Limits) -> Selection:
    """Decode the best candidates and thin them by NMS. Nothing here waits for a GPU."""
    scores, threshold = output.scores, limits.confidence
    if isinstance(threshold, tuple):
        scores = scores.where(scores > _class_thresholds(threshold, scores.device), 0)
        threshold = 0.0
    class_count = scores.shape[2]
    scores = scores.flatten(1)
    candidate_counts = (scores > threshold).count_nonzero(1)
    count, max_kept = limits.max_candidates, limits.max_kept
    if not torch.compiler.is_exporting():  # there the caller pads the anchors to `count` or more
        count = min(count, scores.shape[1])
        if scores.is_cpu:
            count = max(1, min(count, int(candidate_counts.max())))
        max_kept = min(max_kept, count)

    # Sorted into the anchors' order, so that ties fall the same way in any batch.
    candidates = scores.topk(count, sorted=False).indices.sort().values
    scores = scores.gather(1, candidates)
    labels = candidates % class_count
    boxes = output.decode(candidates // class_count)
    kept, _ = ops.nms_rotated_padded(
        boxes,
        scores,
        limits.iou,
        None if limits.class_agnostic else labels,
        score_threshold=threshold,
        max_detections=max_kept,
    )
    rows = kept.clamp(min=0)
    return Selection(
        boxes=boxes.take_along_dim(rows[..., None], dim=1),
        scores=scores.gather(1, rows),
        labels=labels.gather(1, rows).where(kept >= 0, -1),
        candidate_counts=candidate_counts,
    )


@functools.cache
def _class_thresholds(confidence: tuple[float, ...], device: torch.device) -> Tensor:
    """Never evicted: a CUDA graph cannot capture the copy, and reads the tensor on each replay."""
    return torch.tensor(confidence, dtype=torch.float32, device=device)
