"""From a pair of images to the objects in it."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import torch

from ivyolo._support.files import AnyPath
from ivyolo._support.prefetch import prefetch
from ivyolo.errors import InputError
from ivyolo.imaging.frames import FramePair
from ivyolo.imaging.images import ImageLike
from ivyolo.imaging.losses import Losses
from ivyolo.inference import streams
from ivyolo.inference.call_settings import (
    CONFIDENCE,
    IOU,
    CallSettings,
    Classes,
    Confidence,
    changed_settings,
    checked_limits,
    checked_tile_size,
)
from ivyolo.inference.detections import Detections
from ivyolo.inference.engine import Engine
from ivyolo.inference.engine_choice import choose_engine
from ivyolo.inference.onnx_engine import OnnxEngine
from ivyolo.inference.onnx_file import OnnxFile
from ivyolo.inference.pairs import Pair, check_cameras, load_pair
from ivyolo.inference.runner import Runner
from ivyolo.inference.sources import open_sources
from ivyolo.inference.weights_info import WeightsInfo
from ivyolo.model import IVYOLO
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import InputSettings, ThermalLevels, check_image_size
from ivyolo.model.network import OwnModel

Device = str | torch.device | None
Thermal = ThermalLevels | Mapping[str, Any] | None


class Detector:
    """Finds objects in pairs of a visible and an infrared image.

    Args:
        model: A network, or a checkpoint, whose stored settings then apply. The Detector works on
            its own copy, and can be pickled.
        image_size: The long side to which each image is resized. By default it is the
            checkpoint's, or 640 for a bare network.
        device: By default the best there is.
        precision: ``auto``, for 16 bits where the hardware is faster in them, or ``float32``,
            ``bfloat16`` or ``float16``. ``int8`` is the fastest on a CPU, and needs a checkpoint
            with the activation ranges that training or ``ivyolo calibrate`` stores.
    """

    def __init__(
        self,
        model: IVYOLO | Checkpoint | OnnxFile,
        image_size: int | None = None,
        device: Device = None,
        precision: str = "auto",
    ) -> None:
        if isinstance(model, OnnxFile):
            self._weights: Checkpoint | OnnxFile = model
            onnx_engine = OnnxEngine(model, image_size, device, precision)
            self._runner = Runner(onnx_engine, onnx_engine.info)
        else:
            if not isinstance(model, Checkpoint):
                model = Checkpoint(model) if image_size is None else Checkpoint(model, image_size)
            size = check_image_size(model.image_size if image_size is None else image_size)
            network = copy.deepcopy(model.model).cpu().eval()
            self._weights = replace(model, model=network, training_state={})
            engine = choose_engine(network, size, device, precision, model.activation_ranges)
            self._runner = Runner(engine, WeightsInfo.of(self._weights))
        self._device = device
        self._precision = precision
        self._latest_images: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """An engine holds native state, so a copy builds its own from the weights."""
        return type(self), (self._weights, self.image_size, self._device, self._precision)

    @classmethod
    def load(
        cls,
        path: AnyPath,
        image_size: int | None = None,
        device: Device = None,
        precision: str = "auto",
        *,
        model: OwnModel | None = None,
    ) -> "Detector":
        """From a checkpoint or an exported ``.onnx`` file, by default at its training size.

        A checkpoint with parts of your own needs ``model``, as for :meth:`IVYOLO.load`.
        """
        if Path(path).suffix.lower() == ".onnx":
            return cls(OnnxFile.read(path), image_size, device, precision)
        return cls(Checkpoint.load(path, model), image_size, device, precision)

    @property
    def engine(self) -> Engine:
        """What runs the network on the device."""
        return self._runner.engine

    @property
    def names(self) -> Sequence[str]:
        """The classes, in the order of the labels."""
        return self._runner.info.names

    @property
    def rotated(self) -> bool:
        """Whether the boxes are rotated."""
        return self._runner.info.rotated

    @property
    def cameras(self) -> str:
        """What the network reads: ``both``, ``visible`` or ``infrared``."""
        return self._runner.info.cameras

    @property
    def image_size(self) -> int:
        """The long side to which each image is resized."""
        return self.engine.image_size

    @property
    def input_settings(self) -> InputSettings:
        """The thermal levels and the homography that calls use by default."""
        return self._runner.info.input_settings

    @property
    def trained_on(self) -> dict[str, Any] | None:
        """The frames and the split of the training run, if the weights know them."""
        return self._runner.info.trained_on

    @property
    def source_size(self) -> tuple[int, int] | None:
        """The typical width and height of the training images, if the weights know it."""
        return self._runner.info.source_size

    @property
    def tile_size(self) -> int:
        """The side, in source pixels, of a tile that the network sees at the scale of training."""
        return self._runner.tile_size

    @property
    def batch_size(self) -> int:
        """How many pairs of one shape go through the network together."""
        return self._runner.batch_size

    @overload
    def __call__(
        self,
        visible: ImageLike | None = None,
        infrared: ImageLike | None = None,
        *args: Any,
        **options: Any,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        visible: Sequence[ImageLike | None] | None = None,
        infrared: Sequence[ImageLike | None] | None = None,
        *args: Any,
        **options: Any,
    ) -> list[Detections]: ...

    def __call__(
        self,
        visible: Any = None,
        infrared: Any = None,
        confidence: Confidence = CONFIDENCE,
        iou: float = IOU,
        max_detections: int | None = None,
        homography: Any = None,
        *,
        thermal: Thermal = None,
        classes: Classes = None,
        class_agnostic: bool = False,
        tile: bool | int = False,
        warn_truncated: bool = True,
    ) -> Detections | list[Detections]:
        """Detect in one pair, or in two lists of images, which gives a list.

        Args:
            visible: A path, encoded bytes, a PIL image, or an array or tensor of height x width
                (x RGB). None stands for an absent camera.
            infrared: The same for the other camera.
            confidence: The score that an object must exceed: a number, a list with one for each
                class, or a mapping from some class names to theirs.
            iou: The overlap above which NMS drops a box.
            max_detections: The most objects in a frame. By default 300, or 300 for each tile.
            homography: Visible pixels to infrared ones. By default it is the one stored with the
                weights. False says that the images already line up.
            thermal: Changes to the stored thermal levels, such as ``{"black_hot": True}``.
            classes: The names or labels of the only classes to detect.
            class_agnostic: Whether NMS lets a box drop boxes of other classes.
            tile: True detects in overlapping tiles of ``tile_size`` as well as in the whole frame.
                A number gives the tiles' side in source pixels.
            warn_truncated: Whether to log a warning the first time that a result is ``truncated``.
        """
        settings = self._settings(
            confidence,
            iou,
            max_detections,
            homography,
            thermal,
            classes,
            class_agnostic,
            tile,
            warn_truncated,
        )
        if not isinstance(visible, list | tuple) and not isinstance(infrared, list | tuple):
            # So that `plot()` works on the latest result, even if the caller kept no image.
            self._latest_images = visible, infrared
            pair = self._load(visible, infrared, settings, "this pair")
            return self._runner.detect_one(pair, settings)

        if visible is None:
            visible = [None] * len(infrared)
        if infrared is None:
            infrared = [None] * len(visible)
        are_lists = isinstance(visible, list | tuple) and isinstance(infrared, list | tuple)
        if not are_lists or len(visible) != len(infrared):
            raise InputError("visible and infrared must be two images, or two lists of one length")

        def load(index: int) -> Pair:
            return self._load(
                visible[index], infrared[index], settings, f"pair {index} of the lists"
            )

        indices = range(len(visible))
        if self.engine.device.type == "cpu":  # whose cores are needed for the network
            return self._runner.detect_many(map(load, indices), settings)
        with contextlib.closing(prefetch(load, indices, depth=self.batch_size)) as pairs:
            return self._runner.detect_many(pairs, settings)

    def stream(
        self,
        visible: AnyPath | int | None = None,
        infrared: AnyPath | int | None = None,
        offset: float = 0,
        *,
        track: bool = False,
        losses: Losses | None = None,
        **options: Any,
    ) -> Iterator[tuple[FramePair, Detections]]:
        """Detect in two images, folders, videos or live cameras, with memory that stays flat.

        Images pair by name and videos by time: an event at ``t`` seconds in the visible video is
        at ``t + offset`` in the infrared one. A camera is its number, its device or a stream's URL,
        and gives its newest frame. While one of two videos or cameras is absent, boxes stay in the
        visible one's pixels.

        ``track`` gives the objects ``track_ids``, and needs the ``track`` extra. ``options`` are
        those of a call. A frame at fault is named in a warning and skipped. Such frames are counted
        in ``losses``, or else in a warning at the end.
        """
        settings = self._settings(**options)
        if visible is not None or infrared is not None:
            check_cameras(self.cameras, visible is not None, infrared is not None)
        if track:
            streams.require_tracking()
        counted = Losses() if losses is None else losses
        frames, live = open_sources(
            visible, infrared, offset, levels=settings.inputs.thermal, losses=counted
        )
        follow = streams.track_in_frames if track else streams.detect_in_frames
        stream = follow(self._runner, frames, settings, live, counted)
        return streams.logging_losses(stream, counted) if losses is None else stream

    def _settings(
        self,
        confidence: Confidence = CONFIDENCE,
        iou: float = IOU,
        max_detections: int | None = None,
        homography: Any = None,
        thermal: Thermal = None,
        classes: Classes = None,
        class_agnostic: bool = False,
        tile: bool | int = False,
        warn_truncated: bool = True,
    ) -> CallSettings:
        limits = checked_limits(
            self.names, confidence, iou, max_detections, classes, class_agnostic
        )
        return CallSettings(
            limits=limits,
            inputs=changed_settings(self.input_settings, homography, thermal),
            tile_size=checked_tile_size(tile, self.tile_size),
            frame_limit=None if max_detections is None else limits.max_detections,
            warn_truncated=warn_truncated,
        )

    def _load(self, visible: Any, infrared: Any, settings: CallSettings, subject: object) -> Pair:
        if isinstance(visible, str | os.PathLike):
            subject = visible
        return load_pair(visible, infrared, settings.inputs, self.cameras, subject)
