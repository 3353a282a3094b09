"""Pairing the newest frames of live cameras."""

import itertools
import math
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

import numpy as np

from ivyolo.errors import InputError
from ivyolo.imaging.files import Size
from ivyolo.imaging.frames import Converter, FramePair
from ivyolo.imaging.video import Video

if TYPE_CHECKING:
    from av import VideoFrame

# In seconds.
STALE_AFTER = 1.0  # with no frame for this long, a camera counts as absent
GIVE_UP_AFTER = 30.0  # with no frame from any camera for this long, the stream fails
_FIRST_RETRY = 0.1
_SLOWEST_RETRY = 2.0


class _Camera:
    """Reads on its own thread, keeps only the newest frame, and reconnects when it is cut off."""

    def __init__(self, video: Video, convert: Converter, changed: threading.Condition) -> None:
        self.video = video
        self.newest_time = -math.inf
        self._unread: VideoFrame | None = None
        self._image: np.ndarray | None = None
        self._convert, self._changed = convert, changed
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def newest(self, now: float) -> np.ndarray | None:
        """The newest frame, unless it is stale. Only frames that are asked for are converted."""
        with self._changed:
            frame, self._unread = self._unread, None
        if frame is not None:
            self._image = self._convert(
                self.video.camera, self.video.pixels(frame), self.video.name
            )
        return self._image if now - self.newest_time < STALE_AFTER else None

    @property
    def size(self) -> Size | None:
        """Of its frames. Some streams tell it only with the first one."""
        return self.video.size if all(self.video.size) else None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(STALE_AFTER)

    def _run(self) -> None:
        while not self._closed.is_set():
            with closing(self.video), suppress(InputError):  # it may have sent no frame at all
                self._read_until_cut_off()
            if not self._closed.is_set():
                detail = f"{self.video.name}: the connection was lost; reconnecting"
                self._convert.losses.add("lost connections", detail)
                self._reconnect()
        self.video.close()

    def _read_until_cut_off(self) -> None:
        with closing(self.video.frames(self._convert.losses)) as frames:
            for _, frame in frames:
                if self._closed.is_set():
                    return
                with self._changed:
                    if self._unread is not None:
                        self._convert.losses.add("live frames skipped to keep up")
                    self._unread, self.newest_time = frame, time.monotonic()
                    self._changed.notify_all()

    def _reconnect(self) -> None:
        delay = _FIRST_RETRY
        while not self._closed.wait(delay):
            with suppress(InputError):
                self.video = Video(self.video.address, self.video.camera)
                return
            delay = min(2 * delay, _SLOWEST_RETRY)


def live_pairs(
    videos: Sequence[Video | None], convert: Converter
) -> Generator[FramePair, None, None]:
    """A pair whenever either camera has a new frame. It ends only by an error or by closing."""
    changed, start = threading.Condition(), time.monotonic()
    with ExitStack() as stack:
        cameras = [
            stack.enter_context(closing(_Camera(video, convert, changed))) if video else None
            for video in videos
        ]
        present = [camera for camera in cameras if camera]
        rate = max(camera.video.rate for camera in present)
        latest = -math.inf

        def newest_time() -> float:
            return max(camera.newest_time for camera in present)

        with changed:
            changed.wait_for(
                lambda: all(camera.newest_time > latest for camera in present), STALE_AFTER
            )
        for number in itertools.count():
            with changed:
                if not changed.wait_for(lambda: newest_time() > latest, GIVE_UP_AFTER):  # noqa: B023
                    names = " and ".join(camera.video.name for camera in present)
                    raise InputError(f"{names}: no frame came for {GIVE_UP_AFTER:g} s")
                latest = newest_time()
            visible, infrared = (camera.newest(latest) if camera else None for camera in cameras)
            if visible is not None or infrared is not None:
                sizes = tuple(camera.size if camera else None for camera in cameras)
                yield FramePair(str(number), visible, infrared, latest - start, rate, sizes)
