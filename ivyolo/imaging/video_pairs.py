"""Pairing the frames of two video files by their time stamps."""

import itertools
import logging
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from ivyolo.imaging.frames import Converter, FramePair
from ivyolo.imaging.video import Video

log = logging.getLogger(__name__)


@dataclass
class _Frame:
    time: float
    image: np.ndarray | None
    is_used: bool = False


class _Playhead:
    """Moves forward through a video whose clock is ``offset`` ahead of the common one."""

    def __init__(self, video: Video, offset: float, convert: Converter) -> None:
        self.period = 1 / video.rate
        self.reach = 0.95 * self.period  # not quite a frame: times are stored to the millisecond
        self.previous: _Frame | None = None
        self.upcoming: _Frame | None = None
        self.frames = video.frames(convert.losses)
        self._video, self._offset, self._convert = video, offset, convert

    def advance(self) -> None:
        self.previous, self.upcoming = self.upcoming, None
        for time, frame in itertools.islice(self.frames, 1):
            name = f"{self._video.name} at {time:.2f} s"
            image = self._convert(self._video.camera, self._video.pixels(frame), name)
            self.upcoming = _Frame(time - self._offset, image)

    def take(self, time: float) -> np.ndarray | None:
        """The frame nearest to ``time``, unless that is a whole frame away."""
        while self.upcoming and self.upcoming.time <= time:
            self.advance()
        frames = [frame for frame in (self.previous, self.upcoming) if frame]
        nearest = min(frames, key=lambda frame: abs(frame.time - time))
        if abs(nearest.time - time) >= self.reach:
            return None
        nearest.is_used = True
        return nearest.image


def video_pairs(
    videos: Sequence[Video | None], offset: float, convert: Converter
) -> Generator[FramePair, None, None]:
    """A pair for each frame of the faster video, and for the other's frames where it has none.

    An event at ``t`` seconds in the visible video is at ``t + offset`` in the infrared one.
    """
    playheads = [
        _Playhead(video, shift, convert) if video else None
        for video, shift in zip(videos, (0, offset), strict=True)
    ]
    present = sorted(filter(None, playheads), key=lambda playhead: round(playhead.period, 4))
    faster, slower = present[0], present[-1]
    with ExitStack() as stack:
        for playhead in present:
            stack.callback(playhead.frames.close)
            playhead.advance()
        for number, time in enumerate(iter(lambda: _next_time(faster, slower), None)):
            visible, infrared = (
                playhead.take(time) if playhead else None for playhead in playheads
            )
            if visible is not None or infrared is not None:
                sizes = tuple(video.size if video else None for video in videos)
                yield FramePair(str(number), visible, infrared, time, 1 / faster.period, sizes)

    ends = [head.previous.time + head.period for head in playheads if head and head.previous]
    if abs(ends[0] - ends[-1]) > slower.period:
        log.warning(
            "The videos differ in length: visible ends at %.2f s, infrared at %.2f s", *ends
        )


def _next_time(faster: _Playhead, slower: _Playhead) -> float | None:
    # The slower video's frame gets a pair of its own if no frame of the faster one will take it.
    while (frame := slower.upcoming) is not None:
        if faster.upcoming and frame.time > faster.upcoming.time - slower.period / 2:
            break
        is_alone = faster.previous is None or frame.time - faster.previous.time >= faster.reach
        if is_alone or not frame.is_used:
            return frame.time
        slower.advance()
    return faster.upcoming.time if faster.upcoming else None
