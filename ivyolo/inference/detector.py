"""From a pair of images to the objects in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from ivyolo import boxes as geometry
from ivyolo._support.devices import choose_device, choose_dtype
from ivyolo._support.files import AnyPath
from ivyolo.errors import InputError
from ivyolo.imaging.images import ImageLike, as_infrared, as_visible, size_of
from ivyolo.imaging.preparation import fitted, pack
from ivyolo.imaging.registration import Registration, as_homography
from ivyolo.inference.detections import Detections
from ivyolo.inference.engine import Engine, Limits
from ivyolo.inference.onnx_engine import OnnxEngine
from ivyolo.inference.sources import FramePair, open_sources
from ivyolo.inference.torch_engine import TorchEngine
from ivyolo.model import IVYOLO
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import check_image_size

CONFIDENCE = 0.25
IOU = 0.5
MAX_DETECTIONS = 300
_MOST_PIXELS_A_BATCH = 1 << 26  # of the source images


class _Pair(NamedTuple):
    packed: np.ndarray
    registration: Registration | None  # None where there is one image


class Detector:
    """Finds objects in pairs of a visible and an infrared image.

    It works on its own copy of ``model``, prepared for ``device`` (by default the best there is).
    Each image is resized to a long side of ``image_size``. ``precision`` is ``auto``, for 16 bits
    where the hardware is faster in them, or ``float32``, ``bfloat16`` or ``float16``.
    """

    def __init__(
        self,
        model: IVYOLO | Engine,
        image_size: int = 640,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> None:
        if isinstance(model, Engine):
            self.engine = model
        else:
            place = choose_device(device)
            dtype = choose_dtype(precision, place, training=False)
            self.engine = TorchEngine(model, check_image_size(image_size), place, dtype)

    @classmethod
    def load(
        cls,
        path: AnyPath,
        image_size: int | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> "Detector":
        """From a checkpoint or an exported ``.onnx`` file, by default at its training size."""
        if Path(path).suffix.lower() == ".onnx":
            return cls(OnnxEngine(Path(path), image_size, device, precision))
        checkpoint = Checkpoint.load(path)
        size = checkpoint.image_size if image_size is None else image_size
        return cls(checkpoint.model, size, device, precision)

    @property
    def names(self) -> Sequence[str]:
        return self.engine.names

    @property
    def image_size(self) -> int:
        return self.engine.image_size

    @property
    def batch_size(self) -> int:
        """How many pairs of one shape go through the network together."""
        pixels = 1 << 19 if self.engine.device.type == "cpu" else 32 * 640**2
        return max(1, min(32, pixels // self.image_size**2))

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        visible: ImageLike | None,
        infrared: ImageLike | None,
        confidence: float = ...,
        iou: float = ...,
        max_detections: int = ...,
        homography: Any = ...,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        visible: Sequence[ImageLike | None] | None,
        infrared: Sequence[ImageLike | None] | None,
        confidence: float = ...,
        iou: float = ...,
        max_detections: int = ...,
        homography: Any = ...,
    ) -> list[Detections]: ...

    def __call__(
        self,
        visible: Any,
        infrared: Any,
        confidence: float = CONFIDENCE,
        iou: float = IOU,
        max_detections: int = MAX_DETECTIONS,
        homography: Any = None,
    ) -> Detections | list[Detections]:
        """Detect in one pair, or in two lists of images, which gives a list.

        An image is a path, or an array or tensor of height x width (x RGB); None stands for an
        absent camera. Objects that score above ``confidence`` are thinned by NMS at ``iou``.
        ``homography`` maps visible pixels to infrared ones, for cameras whose views differ.
        """
        limits, matrix = _limits(confidence, iou, max_detections), as_homography(homography)
        lists = [images for images in (visible, infrared) if isinstance(images, list | tuple)]
        if not lists:
            return self._detect([_load(visible, infrared, matrix)], limits)[0]
        visible, infrared = (
            [None] * len(lists[0]) if x is None else x for x in (visible, infrared)
        )
        if not all(
            isinstance(x, list | tuple) and len(x) == len(lists[0]) for x in (visible, infrared)
        ):
            raise InputError("visible and infrared must be two images, or two lists of one length")

        # Only equal shapes share a batch: shuffle attention would see any further padding.
        results: dict[int, Detections] = {}
        waiting: dict[tuple[int, ...], dict[int, _Pair]] = defaultdict(dict)

        def run(shape: tuple[int, ...]) -> None:
            batch = waiting.pop(shape)
            results.update(zip(batch, self._detect(list(batch.values()), limits), strict=True))

        pixels = 0
        for index, images in enumerate(zip(visible, infrared, strict=True)):
            pair = _load(*images, matrix)
            waiting[pair.packed.shape][index] = pair
            pixels += pair.packed.size // 4
            if len(waiting[pair.packed.shape]) == self.batch_size:
                run(pair.packed.shape)
            if pixels > _MOST_PIXELS_A_BATCH:
                for shape in list(waiting):
                    run(shape)
                pixels = 0
        for shape in list(waiting):
            run(shape)
        return [results[index] for index in range(len(results))]

    def stream(
        self,
        visible: AnyPath | int | None,
        infrared: AnyPath | int | None,
        offset: float = 0,
        **settings: Any,
    ) -> Iterator[tuple[FramePair, Detections]]:
        """Detect in two images, folders, videos or live cameras, with memory that stays flat.

        Images pair by name and videos by time: an event at ``t`` seconds in the visible video is
        at ``t + offset`` in the infrared one. A camera is its number, its device or a stream's URL,
        and gives its newest frame. ``settings`` are those of a call.
        """
        moments, live = open_sources(visible, infrared, offset)
        return self._follow(moments, 1 if live else self.batch_size, settings)

    def _follow(
        self, moments: Iterable[FramePair], batch_size: int, settings: dict[str, Any]
    ) -> Iterator[tuple[FramePair, Detections]]:
        settings = settings | {"homography": as_homography(settings.get("homography"))}
        remaining = iter(moments)
        try:
            while batch := [
                moment for _, moment in zip(range(batch_size), remaining, strict=False)
            ]:
                try:
                    found = self(
                        [m.visible for m in batch], [m.infrared for m in batch], **settings
                    )
                except InputError as error:
                    raise InputError(f"{batch[0].name}: {error}") from None
                yield from zip(batch, found, strict=True)
        finally:
            getattr(remaining, "close", list)()

    def _detect(self, pairs: list[_Pair], limits: Limits) -> list[Detections]:
        arrays = [pair.packed for pair in pairs]
        packed = torch.from_numpy(arrays[0][None] if len(arrays) == 1 else np.stack(arrays))
        with torch.no_grad(), torch.autocast(self.engine.device.type, enabled=False):
            selection = self.engine(packed, limits)
        columns = selection.boxes.numpy(), selection.scores.numpy(), selection.labels.numpy()
        cut = limits.max_detections
        results = []
        for index, pair in enumerate(pairs):
            boxes, scores, labels = (column[index] for column in columns)
            detections = self._in_source(pair, boxes[:cut], scores[:cut], labels[:cut])
            capped = selection.candidate_counts[index] > limits.max_candidates
            results.append(replace(detections, truncated=bool(capped or (labels[cut:] >= 0).any())))
        return results

    def _in_source(
        self, pair: _Pair, found: np.ndarray, scores: np.ndarray, labels: np.ndarray
    ) -> Detections:
        """Map one image's boxes from the network's pixels back to each camera's."""
        size, rotated = size_of(pair.packed), self.engine.rotated
        inner = fitted(size, self.image_size)
        keep = labels >= 0
        if rotated:
            keep &= (found[:, :2] < inner).all(1)
        else:
            low, high = (
                (found[:, :2] + side * found[:, 2:4]).clip(0, inner) for side in (-0.5, 0.5)
            )
            found[:, :2], found[:, 2:4] = (low + high) / 2, high - low
            keep &= (high > low).all(1)
        boxes = torch.from_numpy(found[keep])
        boxes = geometry.rescale(boxes, size[0] / inner[0], size[1] / inner[1])

        in_infrared = None
        if (maps := pair.registration) and not maps.is_identity:
            boxes, in_infrared = (
                _unmap(boxes, matrix, rotated) for matrix in (maps.from_visible, maps.from_infrared)
            )
        return Detections(
            boxes,
            torch.from_numpy(scores[keep]),
            torch.from_numpy(labels[keep]),
            self.names,
            rotated,
            in_infrared,
        )


def _limits(confidence: float, iou: float, max_detections: int) -> Limits:
    for name, value in (("confidence", confidence), ("iou", iou)):
        if not 0 <= value <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value}")
    if max_detections < 1:
        raise InputError(f"max_detections must be at least 1, not {max_detections}")
    return Limits(float(confidence), float(iou), int(max_detections))


def _load(
    visible: ImageLike | None, infrared: ImageLike | None, matrix: np.ndarray | None
) -> _Pair:
    colour = None if visible is None else as_visible(visible)
    grey = None if infrared is None else as_infrared(infrared)
    if colour is None and grey is None:
        raise InputError("visible and infrared are both None; a pair needs at least one image")
    if colour is None or grey is None:
        return _Pair(pack(colour, grey), None)
    subject = visible if isinstance(visible, str | Path) else "this pair"
    registration = Registration.between(size_of(colour), size_of(grey), matrix, subject)
    return _Pair(pack(*registration.align(colour, grey)), registration)


def _unmap(boxes: Tensor, matrix: np.ndarray, rotated: bool) -> Tensor:
    if np.array_equal(matrix, np.eye(3)):
        return boxes
    corners = geometry.project(geometry.to_corners(boxes), torch.from_numpy(np.linalg.inv(matrix)))
    return geometry.enclose(corners, rotated)
