"""Writing pictures as a video."""

import contextlib
import errno
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Self

import cv2
import numpy as np

_TICK = Fraction(1, 1000)  # Matroska stores times in milliseconds


class VideoWriter:
    """MPEG-4 video in a Matroska file, which plays up to wherever it was cut off.

    Use it as a context manager. Whatever cannot be written raises an OSError that names the file.
    """

    def __init__(self, path: Path, rate: float) -> None:
        import av

        self._path = path
        self._start: float | None = None
        self._last_stamp = -1
        with self._naming_the_file():
            options = {"cluster_time_limit": "1000", "flush_packets": "1"}
            self._container = av.open(f"file:{path}", "w", "matroska", container_options=options)
            self._stream = self._container.add_stream(
                "mpeg4",
                Fraction(rate).limit_denominator(1001),
                options={"qmin": "3", "qmax": "3"},  # constant quality
                time_base=_TICK,
            )

    def write(self, picture: np.ndarray, time: float) -> None:
        """Add an RGB picture at ``time`` in seconds. All have one size, with even sides."""
        import av

        if self._start is None:
            self._start = time
            encoder = self._stream.codec_context
            encoder.height, encoder.width = picture.shape[:2]
        planes = cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420).view(np.uint8)
        frame = av.VideoFrame.from_numpy_buffer(planes, format="yuv420p")
        self._last_stamp = max(self._last_stamp + 1, round((time - self._start) / _TICK))
        frame.pts, frame.time_base = self._last_stamp, _TICK
        with self._naming_the_file():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Write the last frames and the index."""
        with self._naming_the_file(), self._container:
            if self._start is not None:
                self._container.mux(self._stream.encode(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            number = error.errno if isinstance(error, OSError) else errno.EIO
            raise OSError(number, error.strerror, str(self._path)) from None
