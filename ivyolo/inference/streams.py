"""Detecting in the frames of a source as they come, and going on past a frame at fault."""

import contextlib
import importlib.util
import logging
from collections.abc import Generator, Iterable, Iterator

import torch

from ivyolo._support.prefetch import prefetch
from ivyolo.errors import InputError
from ivyolo.imaging.frames import FramePair
from ivyolo.imaging.losses import Losses
from ivyolo.inference.call_settings import CallSettings
from ivyolo.inference.detections import Detections
from ivyolo.inference.pairs import Pair, load_pair
from ivyolo.inference.plan.engine import PlanEngine
from ivyolo.inference.runner import Runner
from ivyolo.model.input_settings import InputSettings

log = logging.getLogger(__name__)

Stream = Generator[tuple[FramePair, Detections], None, None]
_MAX_BATCH_PIXELS = 1 << 24  # of source images


def detect_in_frames(
    runner: Runner,
    frames: Generator[FramePair, None, None],
    settings: CallSettings,
    live: bool,
    losses: Losses,
) -> Stream:
    """Each usable frame with its detections. The others are counted in ``losses``."""

    def detect(batch: list[tuple[FramePair, Pair]]) -> list[tuple[FramePair, Detections]]:
        results = runner.detect_many([pair for _, pair in batch], settings)
        return list(zip([frame for frame, _ in batch], results, strict=True))

    loaded = _load_frames(frames, settings, runner.info.cameras, losses)
    batches = _consecutive_batches(loaded, 1 if live else runner.batch_size)
    # The plan gives up the threads that decoding and drawing interrupt. Two batches at once keep
    # the cores busy all the same.
    if isinstance(runner.engine, PlanEngine) and torch.get_num_threads() > 1 and not live:
        detected = prefetch(detect, batches, depth=3, workers=2)
    else:
        detected = (detect(batch) for batch in batches)
    with contextlib.closing(frames), contextlib.closing(detected):
        for results in detected:
            yield from results


def require_tracking() -> None:
    """Names the extra, since installing ``trackers`` alone would break OpenCV on a bare server."""
    if not importlib.util.find_spec("trackers"):
        raise InputError('tracking needs the track extra: pip install "ivyolo[track]"')


def track_in_frames(
    runner: Runner,
    frames: Generator[FramePair, None, None],
    settings: CallSettings,
    live: bool,
    losses: Losses,
) -> Stream:
    """As :func:`detect_in_frames`, with ``track_ids``."""
    from ivyolo.inference.tracking import Tracker, with_weak_detections

    lowered = settings._replace(limits=with_weak_detections(settings.limits), warn_truncated=False)
    tracker = None
    with contextlib.closing(detect_in_frames(runner, frames, lowered, live, losses)) as stream:
        for frame, detections in stream:
            tracker = tracker or Tracker(settings.limits, frame.rate)
            tracked = tracker.update(detections, frame.time)
            runner.notice_truncation(tracked, settings)
            yield frame, tracked


def logging_losses(stream: Stream, losses: Losses) -> Stream:
    """``stream``, followed by one line that counts what it lost."""
    try:
        yield from stream
    finally:
        if losses:
            log.warning("Not all of the input could be used (%s)", losses)


def _load_frames(
    frames: Iterable[FramePair], settings: CallSettings, cameras: str, losses: Losses
) -> Iterator[tuple[FramePair, Pair]]:
    """A frame at fault is skipped. It is an error only if the whole source is at fault."""
    inputs = InputSettings(homography=settings.inputs.homography)  # the source applied the levels
    first_error = None
    any_loaded = any_registered = False
    for frame in frames:
        is_timed = frame.time is not None
        has_both = frame.visible is not None and frame.infrared is not None
        try:
            pair = load_pair(
                frame.visible,
                frame.infrared,
                inputs,
                cameras=cameras,
                subject=f"frame {frame.name}" if is_timed else frame.name,
                usual_sizes=frame.sizes,
            )
        except InputError as error:
            # Two videos or cameras keep their sizes, so their first pair speaks for the rest.
            if is_timed and has_both and not any_registered:
                raise
            first_error = first_error or error
            losses.add("skipped frames", str(error))
            continue
        any_loaded = True
        any_registered |= has_both
        yield frame, pair
    if first_error and not any_loaded:
        raise first_error


def _consecutive_batches(
    loaded: Iterable[tuple[FramePair, Pair]], batch_size: int
) -> Iterator[list[tuple[FramePair, Pair]]]:
    batch = []
    pixels = 0
    for frame, pair in loaded:
        batch.append((frame, pair))
        pixels += pair.packed.shape[0] * pair.packed.shape[1]
        if len(batch) == batch_size or pixels >= _MAX_BATCH_PIXELS:
            yield batch
            batch = []
            pixels = 0
    if batch:
        yield batch
