"""Running an engine over many pairs: in batches, or each in tiles."""

import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor

from ivyolo.imaging.images import size_of
from ivyolo.inference.call_settings import CallSettings
from ivyolo.inference.detections import Detections
from ivyolo.inference.engine import Engine, Limits, Selection
from ivyolo.inference.pairs import Objects, Pair, as_detections, unpack_selection
from ivyolo.inference.tiling import merge_tiles, tile_grid
from ivyolo.inference.weights_info import WeightsInfo

log = logging.getLogger(__name__)

_MAX_WAITING_PIXELS = 1 << 26  # of source images that wait for their batch to fill
_NOTICEABLE_SHRINK = 2.5  # how much more than the training images a frame may shrink unremarked


class Runner:
    """Turns loaded pairs into detections, and gives each kind of notice once."""

    def __init__(self, engine: Engine, info: WeightsInfo) -> None:
        self.engine = engine
        self.info = info
        batch_pixels = 1 << 19 if engine.device.type == "cpu" else 32 * 640**2
        self.batch_size = max(1, min(32, batch_pixels // engine.image_size**2))
        # Weights that do not know their images' size are taken to have seen them unresized.
        training_side = max(info.source_size) if info.source_size else info.image_size
        self.tile_size = round(training_side * engine.image_size / info.image_size)
        self._noticed: set[object] = set()

    def detect_one(self, pair: Pair, settings: CallSettings) -> Detections:
        """The objects in one pair."""
        if settings.tile_size and max(size_of(pair.packed)) > settings.tile_size:
            return self._finish(self._detect_in_tiles(pair.packed, settings), pair, settings)
        return self._finish(self._detect_whole(pair.packed, settings.limits), pair, settings)

    def detect_many(self, pairs: Iterable[Pair], settings: CallSettings) -> list[Detections]:
        """The objects in each pair, in order. Only a few batches' images are held at a time."""
        if settings.tile_size:
            return [self.detect_one(pair, settings) for pair in pairs]
        started: deque[dict[int, Pair]] = deque()

        def inputs() -> Iterator[Tensor]:
            for batch in _batches_of_one_shape(pairs, self.batch_size):
                started.append(batch)
                yield self.engine.stack([pair.packed for pair in batch.values()])

        results = {}
        for selection in self.engine.map(inputs(), settings.limits):
            batch = started.popleft()
            unpacked = self._unpack(selection, next(iter(batch.values())).packed, settings.limits)
            for (index, pair), objects in zip(batch.items(), unpacked, strict=True):
                results[index] = self._finish(objects, pair, settings)
        return [results[index] for index in range(len(results))]

    def notice_truncation(self, detections: Detections, settings: CallSettings) -> None:
        """Log a warning, the first time that a limit on the number of boxes cuts a result."""
        limit = settings.limits.max_detections
        if detections.truncated and settings.warn_truncated and self._is_first(limit):
            log.warning(
                "A frame has more boxes than max_detections=%d allows (with at most %d candidates"
                " for NMS), so its weakest were left out. Raise max_detections (--max-detections)"
                " or the confidence. Results that were cut have `truncated` set",
                limit,
                settings.limits.max_candidates,
            )

    def _detect_whole(self, packed: np.ndarray, limits: Limits) -> Objects:
        return self._unpack(self.engine(self.engine.stack([packed]), limits), packed, limits)[0]

    def _detect_in_tiles(self, packed: np.ndarray, settings: CallSettings) -> Objects:
        assert settings.tile_size is not None
        limits = settings.limits
        tiles = tile_grid(size_of(packed), settings.tile_size)
        crops = [packed[top:bottom, left:right] for left, top, right, bottom in tiles]
        # A batch of large tiles is kept to the memory that a batch of whole frames may take.
        step = max(1, min(self.batch_size, _MAX_WAITING_PIXELS // settings.tile_size**2))
        batches = (
            self.engine.stack(crops[start : start + step]) for start in range(0, len(crops), step)
        )
        in_tiles = itertools.chain.from_iterable(
            self._unpack(selection, crops[0], limits)
            for selection in self.engine.map(batches, limits)
        )
        in_frame = self._detect_whole(packed, limits)
        return merge_tiles(tiles, list(in_tiles), in_frame, limits, settings.frame_limit)

    def _unpack(self, selection: Selection, packed: np.ndarray, limits: Limits) -> list[Objects]:
        size = size_of(packed)
        return unpack_selection(selection, size, self.engine.image_size, limits, self.info.rotated)

    def _finish(self, objects: Objects, pair: Pair, settings: CallSettings) -> Detections:
        width, height = size_of(pair.packed)
        shrink = max(width, height) / self.tile_size
        if shrink >= _NOTICEABLE_SHRINK and not settings.tile_size and self._is_first("shrink"):
            log.warning(
                "A %dx%d frame is shrunk %.1f times more than %s, so small objects may be missed."
                " tile=True (--tile) detects in tiles at the scale of training",
                width,
                height,
                shrink,
                "the training images were" if self.info.source_size else "a tile would be",
            )
        if not settings.tile_size:
            self._notice_long_boxes(objects, max(width, height))
        detections = as_detections(objects, pair, self.info.names, self.info.rotated)
        self.notice_truncation(detections, settings)
        return detections

    def _notice_long_boxes(self, objects: Objects, long_side: int) -> None:
        """An object that is longer than the heads can express comes out in halves."""
        limit, image_size = self.info.longest_box, self.engine.image_size
        if image_size <= max(limit, self.info.image_size):
            return
        longest = objects.boxes[:, 2:4].max(initial=0) * image_size / long_side
        if longest > limit / 2 and self._is_first("long boxes"):
            log.warning(
                "These weights cannot give a box longer than %d of the network's %d pixels, so"
                " large objects may be split. An image size of at most %d avoids that",
                limit,
                image_size,
                limit,
            )

    def _is_first(self, notice: object) -> bool:
        is_first = notice not in self._noticed
        self._noticed.add(notice)
        return is_first


def _batches_of_one_shape(pairs: Iterable[Pair], batch_size: int) -> Iterator[dict[int, Pair]]:
    """Batches of pairs, keyed by their positions.

    Only equal shapes share a batch, because shuffle attention would see any further padding.
    """
    waiting: dict[tuple[int, ...], dict[int, Pair]] = defaultdict(dict)
    waiting_pixels = 0
    for index, pair in enumerate(pairs):
        height, width = shape = pair.packed.shape[:2]
        waiting[shape][index] = pair
        waiting_pixels += height * width
        if len(waiting[shape]) == batch_size:
            waiting_pixels -= batch_size * height * width
            yield waiting.pop(shape)
        elif waiting_pixels > _MAX_WAITING_PIXELS:
            yield from waiting.values()
            waiting.clear()
            waiting_pixels = 0
    yield from waiting.values()
