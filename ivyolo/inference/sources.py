"""Pairs to detect in: from two images, two folders, two videos or two live cameras."""

import logging
import math
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ivyolo._support.files import AnyPath
from ivyolo._support.prefetch import prefetch
from ivyolo.data import pairing
from ivyolo.data.folders import natural_order
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.images import SUFFIXES, as_infrared, as_visible
from ivyolo.imaging.losses import Losses
from ivyolo.imaging.video import STALE_AFTER, Camera, Video, VideoFrame, is_live, shown
from ivyolo.model.input_settings import ThermalLevels

log = logging.getLogger(__name__)

FrameSource = AnyPath | int | None
CAMERAS = ("visible", "infrared")
_READ_AHEAD = 8


@dataclass(frozen=True, eq=False)
class FramePair:
    """What the two cameras saw, as 8-bit images. An absent camera's is None."""

    name: str  # the images' name, or a frame's number
    visible: np.ndarray | None
    infrared: np.ndarray | None
    time: float | None = None  # in seconds; on the visible video's clock, or since a camera started
    rate: float | None = None  # of frames a second, where there is a time

    @property
    def cameras(self) -> list[str]:
        return [camera for camera in CAMERAS if getattr(self, camera) is not None]


def _kind(source: AnyPath | int) -> str:
    if is_live(source):
        return "camera"
    path = Path(source)  # type: ignore[arg-type]
    if not path.exists():
        raise InputError(f"{shown(source)}: no such file or folder")
    return "folder" if path.is_dir() else "image" if path.suffix.lower() in SUFFIXES else "video"


def open_sources(
    visible: FrameSource,
    infrared: FrameSource,
    offset: float = 0,
    *,
    levels: ThermalLevels | None = None,
    losses: Losses | None = None,
) -> tuple[Generator[FramePair, None, None], bool]:
    """The pairs, read as they are asked for, and whether they are live."""
    sources = visible, infrared
    kinds = [_kind(source) for source in sources if source is not None]
    if not kinds:
        raise InputError("give a visible source, an infrared one, or both")
    if kinds[0] != kinds[-1]:
        raise InputError(f"the two sources must be of one kind, not {kinds[0]} and {kinds[1]}")
    if not math.isfinite(offset) or (offset and kinds[0] != "video"):
        raise InputError("offset is a number of seconds, and is for video files only")
    if kinds[0] == "camera":
        return _noting_absences(_live(sources), sources), True
    paths = [None if source is None else Path(source) for source in sources]  # type: ignore[arg-type]
    if kinds[0] == "video":
        videos = [Video(path) if path else None for path in paths]
        return _noting_absences(_in_step(videos, offset), sources), False
    return (_folders if kinds[0] == "folder" else _images)(paths), False


def _moment(name: str, images: Sequence[AnyPath | np.ndarray | None], *clock: float) -> FramePair:
    visible, infrared = images
    colour = None if visible is None else as_visible(visible)
    return FramePair(name, colour, None if infrared is None else as_infrared(infrared), *clock)


def _images(paths: list[Path | None]) -> Generator[FramePair, None, None]:
    moment = _moment(next(path.stem for path in paths if path), paths)
    return (moment for _ in range(1))


def _folders(folders: list[Path | None]) -> Generator[FramePair, None, None]:
    """A frame that one camera lacks, or has broken, is detected in with the other alone."""
    shared = folders[0] is not None and folders[0] == folders[1]
    indexes = [
        pairing.index_images(folder, pairing.ENDINGS[camera] if shared else "") if folder else {}
        for camera, folder in enumerate(folders)
    ]
    for folder, index in zip(folders, indexes, strict=True):
        if folder and not index:
            raise InputError(f"{folder}: holds no images" + " named for each camera" * shared)
    if all(folders) and not indexes[0].keys() & indexes[1].keys():
        raise InputError(f"{folders[0]} and {folders[1]}: no two images have the same name")
    frames = indexes[1] | indexes[0]

    def read(key: str) -> FramePair | None:
        images: list[np.ndarray | None] = [None, None]
        for camera, (convert, index) in enumerate(
            zip((as_visible, as_infrared), indexes, strict=True)
        ):
            try:
                if key in index:
                    images[camera] = convert(index[key].path)
                elif folders[camera]:
                    log.warning("%s: has no %s partner", frames[key].path, CAMERAS[camera])
            except BrokenImageError as error:
                log.warning("%s", error)
        readable = any(image is not None for image in images)
        return FramePair(frames[key].name, images[0], images[1]) if readable else None

    return (m for m in prefetch(read, sorted(frames, key=natural_order), _READ_AHEAD) if m)


class _Playhead:
    """Moves forward through a video whose clock is ``offset`` ahead of the common one."""

    def __init__(self, video: Video, offset: float) -> None:
        self.period, self._offset, self._shots = 1 / video.rate, offset, video.shots()
        self.before: VideoFrame | None = None
        self.next: VideoFrame | None = None
        self.advance()

    def advance(self) -> VideoFrame | None:
        shot = next(self._shots, None)
        self.before, self.next = (
            self.next,
            shot and VideoFrame(shot.time - self._offset, shot.image),
        )
        return self.before

    def nearest(self, moment: float) -> np.ndarray | None:
        """The frame closest in time, unless it is more than a frame away."""
        while self.next and self.next.time <= moment:
            self.advance()
        shots = (shot for shot in (self.before, self.next) if shot)
        best = min(shots, key=lambda shot: abs(shot.time - moment), default=None)
        reach = 0.95 * self.period  # times are stored to the millisecond
        return best.image if best and abs(best.time - moment) < reach else None


def _in_step(videos: Sequence[Video | None], offset: float) -> Generator[FramePair, None, None]:
    """The faster video sets the pace, and the other's frames are added where it has none."""
    heads = [
        _Playhead(video, shift) if video else None
        for video, shift in zip(videos, (0, offset), strict=True)
    ]
    lead, *others = sorted(filter(None, heads), key=lambda head: round(head.period, 4))
    other = others[0] if others else None

    def times() -> Iterator[float]:
        while lead.next or (other and other.next):
            # A frame of the other's that none of the lead's comes near has a moment of its own.
            if other and other.next and (not lead.next or other.next.time < lead.next.time):
                alone = other.next.time
                if lead.nearest(alone) is None:
                    yield alone
                    continue
                if not lead.next:
                    other.advance()
                    continue
            assert lead.next
            yield lead.next.time

    def read(numbered: tuple[int, float, list[np.ndarray | None]]) -> FramePair:
        return _moment(str(numbered[0]), numbered[2], numbered[1], 1 / lead.period)

    frames = (
        (n, t, [head.nearest(t) if head else None for head in heads]) for n, t in enumerate(times())
    )
    yield from _prefetched(map(read, frames))
    ends = [head.before.time + head.period for head in heads if head and head.before]
    if other and abs(ends[0] - ends[1]) > other.period:
        log.warning(
            "The videos differ in length: visible ends at %.2f s, infrared at %.2f s", *ends
        )


def _prefetched(moments: Iterator[FramePair]) -> Iterator[FramePair]:
    with closing(
        prefetch(lambda _: next(moments, None), iter(int, 1), _READ_AHEAD, workers=1)
    ) as read:
        yield from iter(lambda: next(read), None)


def _live(sources: Sequence[FrameSource]) -> Generator[FramePair, None, None]:
    changed, start = threading.Condition(), time.monotonic()
    with ExitStack() as stack:
        cameras = [
            None if source is None else stack.enter_context(closing(Camera(source, changed)))
            for source in sources
        ]
        present = list(filter(None, cameras))
        with changed:
            changed.wait_for(lambda: all(c.newest or not c.running for c in present), STALE_AFTER)
        count, latest = 0, -math.inf

        def newest() -> float:
            return max((c.newest.time for c in present if c.newest), default=-math.inf)

        while True:
            with changed:
                while newest() <= latest and any(camera.running for camera in present):
                    changed.wait(STALE_AFTER)
                if newest() <= latest:
                    return
                latest, shots = newest(), [camera and camera.newest for camera in cameras]
            fresh = [s.image if s and latest - s.time < STALE_AFTER else None for s in shots]
            yield _moment(str(count), fresh, latest - start, max(c.rate for c in present))
            count += 1


def _noting_absences(
    moments: Iterable[FramePair], sources: Sequence[FrameSource]
) -> Generator[FramePair, None, None]:
    seen = [source is not None for source in sources]
    with closing(moments) as opened:  # type: ignore[type-var]
        for moment in opened:
            for index, camera in enumerate(CAMERAS):
                if (camera in moment.cameras) != seen[index]:
                    seen[index] = not seen[index]
                    state = "has frames again" if seen[index] else "has no frames; using the other"
                    log.warning("From %.2f s the %s camera %s", moment.time, camera, state)
            yield moment
