"""Frames from video files and live cameras."""

import logging
import math
import os
import re
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ivyolo._support.files import AnyPath
from ivyolo.errors import InputError
from ivyolo.imaging.images import MOST_PIXELS, from_bgr

log = logging.getLogger(__name__)

DEFAULT_RATE = 25.0
STALE_AFTER = 1.0  # seconds without a frame, after which a live camera counts as absent


class VideoFrame(NamedTuple):
    time: float
    image: np.ndarray


def is_live(source: AnyPath | int) -> bool:
    """A camera's number, its device, or the URL of a stream."""
    if isinstance(source, int):
        return True
    text, path = os.fspath(source), Path(source)
    return path.is_char_device() or (not path.exists() and bool(re.match(r"\d+$|\w+://", text)))


def shown(source: AnyPath | int) -> str:
    """The source for messages, without the password or the token that a URL may hold."""
    return re.sub(r"^(\w+://)(?:[^/]*@)?([^?]*).*", r"\1\2", str(source))


def _open(source: AnyPath | int) -> cv2.VideoCapture:
    if not is_live(source):
        capture = cv2.VideoCapture(os.fsencode(Path(source).absolute()), cv2.CAP_FFMPEG)  # type: ignore[arg-type, call-overload]
    else:
        capture = cv2.VideoCapture(int(source) if str(source).isdecimal() else str(source))  # type: ignore[arg-type]
    if not capture.isOpened():
        raise InputError(f"{shown(source)}: cannot be opened as an image, a video or a camera")
    if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MOST_PIXELS:
        raise InputError(f"{shown(source)}: its frames are past the limit of {MOST_PIXELS} pixels")
    pixel_format = int(capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)).to_bytes(
        8, "little", signed=True
    )
    if pixel_format.startswith(b"Y1\x00\x10"):  # 16-bit grey, which conversion would flatten
        capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
    return capture


def _rate(capture: cv2.VideoCapture) -> float:
    rate = capture.get(cv2.CAP_PROP_FPS)
    return rate if math.isfinite(rate) and 0 < rate <= 1000 else DEFAULT_RATE


class Video:
    """A file, read once from its start."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self._capture = path, _open(path)
        self.rate = _rate(self._capture)

    def shots(self) -> Generator[VideoFrame, None, None]:
        """Each frame at its own time stamp, so a varying rate or a dropped frame shifts nothing."""
        last = -1 / self.rate
        try:
            while (read := self._capture.read())[0]:
                stamp = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                last = stamp if stamp > last else last + 1 / self.rate
                yield VideoFrame(last, from_bgr(read[1]))
            if last < 0:
                raise InputError(f"{self.path}: holds no frame that can be read")
        finally:
            self._capture.release()


class Camera:
    """A live source, read on its own thread. Only the newest frame is kept."""

    def __init__(self, source: AnyPath | int, changed: threading.Condition) -> None:
        self._capture, self._changed = _open(source), changed
        self.rate = _rate(self._capture)
        self.newest: VideoFrame | None = None
        self.running = True
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self) -> None:
        try:
            while self.running and (read := self._capture.read())[0]:
                with self._changed:
                    self.newest = VideoFrame(time.monotonic(), from_bgr(read[1]))
                    self._changed.notify_all()
        finally:
            self._capture.release()
            with self._changed:
                self.running = False
                self._changed.notify_all()

    def close(self) -> None:
        self.running = False
        self._thread.join(STALE_AFTER)
