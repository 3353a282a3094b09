"""Pairs to detect in: from two images, two folders, two videos or two live cameras."""

import itertools
import logging
import math
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ivyolo._support.prefetch import prefetch
from ivyolo.data.pairing import ImagePair, pair_folders
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.addresses import Address, is_url, shown
from ivyolo.imaging.containers import is_device
from ivyolo.imaging.files import MOST_PIXELS, count_pages, read_pages, read_size
from ivyolo.imaging.frames import CAMERA_NAMES, Converter, FramePair
from ivyolo.imaging.images import SUFFIXES, as_infrared, as_visible
from ivyolo.imaging.live import live_pairs
from ivyolo.imaging.losses import Losses
from ivyolo.imaging.video import Video
from ivyolo.imaging.video_pairs import video_pairs
from ivyolo.model.input_settings import ThermalLevels

log = logging.getLogger(__name__)

FrameSource = Address | None
FramePairs = Generator[FramePair, None, None]
_MOST_READ_AHEAD = 16  # pairs


def open_sources(
    visible: FrameSource,
    infrared: FrameSource,
    offset: float = 0,
    *,
    levels: ThermalLevels | None = None,
    losses: Losses | None = None,
) -> tuple[FramePairs, bool]:
    """The pairs, read as they are asked for, and whether they are live.

    A frame that one camera lacks, or has broken, comes with the other camera's image alone.
    ``losses`` counts those, and all else that could not be read.
    """
    sources = visible, infrared
    kind = _common_kind([_kind(source) for source in sources if source is not None])
    convert = Converter(levels, Losses() if losses is None else losses)
    if kind == "video":
        return _open_videos(sources, offset, convert)
    _check_offset(offset, allowed=False)
    paths = [None if source is None else Path(source) for source in sources]  # type: ignore[arg-type]
    if kind == "folder":
        return _folder_pairs(paths, convert), False

    name = next(path.stem for path in paths if path)
    files = ImagePair(name, *(str(path) if path else None for path in paths))
    if _has_pages(files):
        return _page_pairs(files, convert), False
    pair = FramePair(  # a lone pair that cannot be read is an error, not a loss
        name,
        as_visible(files.visible) if files.visible else None,
        as_infrared(files.infrared, levels) if files.infrared else None,
        paths=(files.visible, files.infrared),
    )
    return (pair for _ in range(1)), False


def _kind(source: Address) -> str:
    if isinstance(source, int) or is_url(source) or is_device(source):
        return "video"
    if not os.path.exists(source):  # noqa: PTH110 (a Path raises for a long URL, and shows it)
        hint = "" if shown(source) == str(source) else "; a URL starts with rtsp:// or the like"
        raise InputError(f"{shown(source)}: no such file or folder{hint}")
    path = Path(source)
    return "folder" if path.is_dir() else "image" if path.suffix.lower() in SUFFIXES else "video"


def _common_kind(kinds: Sequence[str]) -> str:
    if not kinds:
        raise InputError("give a visible source, an infrared one, or both")
    if kinds[0] != kinds[-1]:
        raise InputError(f"the two sources must be of one kind, not {kinds[0]} and {kinds[1]}")
    return kinds[0]


def _check_offset(offset: float, allowed: bool) -> None:
    if not math.isfinite(offset) or (offset and not allowed):
        raise InputError("offset is a number of seconds, and is for video files only")


def _read_ahead(pixels: int) -> int:
    """How many pairs may wait in memory, for images of this many pixels."""
    return max(1, min(_MOST_READ_AHEAD, MOST_PIXELS // 2 // max(1, pixels)))


def _folder_pairs(folders: Sequence[Path | None], convert: Converter) -> FramePairs:
    listed = pair_folders(folders[0], folders[1])
    if all(folders) and not any(files.visible and files.infrared for files in listed):
        raise InputError(f"{folders[0]} and {folders[1]}: no two images have the same name")

    def read(files: ImagePair) -> Iterable[FramePair]:
        for camera, folder in zip(CAMERA_NAMES, folders, strict=True):
            if folder and getattr(files, camera) is None:
                detail = f"{files.visible or files.infrared}: has no {camera} partner"
                convert.losses.add(f"frames with no {camera} image", detail)
        return _page_pairs(files, convert) if _has_pages(files) else [_read_files(files, convert)]

    def pairs() -> FramePairs:
        pixels = 0
        with suppress(BrokenImageError):
            pixels = math.prod(read_size(str(listed[0].visible or listed[0].infrared)))
        # The first pair is read before the others, since it decides whether to go on at all.
        yield from (pair for pair in read(listed[0]) if pair.cameras)
        with closing(prefetch(read, listed[1:], _read_ahead(pixels))) as results:
            yield from (pair for pair in itertools.chain.from_iterable(results) if pair.cameras)

    return pairs()


def _read_files(files: ImagePair, convert: Converter) -> FramePair:
    visible = convert("visible", files.visible) if files.visible else None
    infrared = convert("infrared", files.infrared) if files.infrared else None
    paths = None if visible is None else files.visible, None if infrared is None else files.infrared
    return FramePair(files.name, visible, infrared, paths=paths)


def _has_pages(files: ImagePair) -> bool:
    with suppress(BrokenImageError):  # reading it will say so
        return any(count_pages(path) > 1 for path in (files.visible, files.infrared) if path)
    return False


def _page_pairs(files: ImagePair, convert: Converter) -> FramePairs:
    """Multi-page TIFF files pair page by page."""
    paths = files.visible, files.infrared
    pages = (read_pages(path) if path else () for path in paths)
    for number, images in enumerate(itertools.zip_longest(*pages), start=1):
        converted = []
        for camera, path, image in zip(CAMERA_NAMES, paths, images, strict=True):
            if path and image is None:
                detail = f"{path}: has no page {number}"
                convert.losses.add(f"frames with no {camera} image", detail)
            name = f"{path}, page {number}"
            if isinstance(image, BrokenImageError):
                convert.losses.add("unreadable images", str(image))
                image = None
            converted.append(None if image is None else convert(camera, image, name))
        pair = FramePair(f"{files.name}_{number}", converted[0], converted[1])
        if pair.cameras:
            yield pair


def _open_videos(
    sources: Sequence[FrameSource], offset: float, convert: Converter
) -> tuple[FramePairs, bool]:
    with ExitStack() as stack:
        videos = [
            None if source is None else stack.enter_context(closing(Video(source, camera)))
            for source, camera in zip(sources, CAMERA_NAMES, strict=True)
        ]
        present = [video for video in videos if video]
        kind = _common_kind(["camera" if video.is_live else "video" for video in present])
        _check_offset(offset, allowed=kind == "video")
        open_files = stack.pop_all()
    if kind == "camera":  # each camera's thread closes its own connection
        return _noting_absences(live_pairs(videos, convert), videos, convert.losses), True
    depth = _read_ahead(max(math.prod(video.size) for video in present))
    pairs = _decoded_ahead(video_pairs(videos, offset, convert), depth, open_files)
    return _noting_absences(pairs, videos, convert.losses), False


def _decoded_ahead(pairs: FramePairs, depth: int, open_files: ExitStack) -> FramePairs:
    results = prefetch(lambda _: next(pairs, None), itertools.count(), depth, workers=1)
    with open_files, closing(pairs), closing(results):
        yield from iter(results.__next__, None)


def _noting_absences(
    pairs: FramePairs, videos: Sequence[Video | None], losses: Losses
) -> FramePairs:
    was_present = {video.camera: True for video in videos if video}
    with closing(pairs):
        for pair in pairs:
            for camera in was_present:
                is_present = camera in pair.cameras
                if not is_present:
                    losses.add(f"frames with no {camera} image")
                if is_present != was_present[camera]:
                    state = "has frames again" if is_present else "has no frames; using the other"
                    log.warning("From %.2f s the %s camera %s", pair.time, camera, state)
                was_present[camera] = is_present
            yield pair
