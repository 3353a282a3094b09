"""The steps of ``ivyolo register``: choosing pairs, fitting, and drawing the result."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ivyolo._support.files import new_folder
from ivyolo.data.opening import image_pairs
from ivyolo.data.pairing import ImagePair, pair_folders
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging import drawing
from ivyolo.imaging.alignment import SURE_ABOVE, align_cameras
from ivyolo.imaging.files import Size, read_size
from ivyolo.imaging.images import as_infrared, as_visible, size_of, write_image
from ivyolo.imaging.points import fit_homography
from ivyolo.imaging.registration import Registration
from ivyolo.inference.sources import FrameSource, open_sources
from ivyolo.model.input_settings import Homography, ThermalLevels

log = logging.getLogger(__name__)
Item = TypeVar("Item")

_MOST_PAIRS = 16
_MOST_HEADERS = 200  # that are read to find the commonest sizes
_MOST_VIDEO_FRAMES = 600
_PAIRS_SHOWN = 4


class Pair(NamedTuple):
    """Two 8-bit images of one moment."""

    name: str
    visible: np.ndarray
    infrared: np.ndarray


class Fit(NamedTuple):
    """A homography, with a sentence on how good it is."""

    homography: Homography
    remark: str
    is_sure: bool = True


def pairs_from_dataset(data: Path, levels: ThermalLevels) -> list[Pair]:
    """Pairs from all over a data set, of its commonest image sizes."""
    return _read_commonest(image_pairs(data), levels, data)


def pairs_from_sources(
    visible: FrameSource, infrared: FrameSource, offset: float, levels: ThermalLevels
) -> list[Pair]:
    """Pairs from all over two folders, or from the start of two videos."""
    if all(os.path.isdir(str(source)) for source in (visible, infrared)):  # noqa: PTH112 (may be URLs)
        return _read_commonest(
            pair_folders(Path(str(visible)), Path(str(infrared))), levels, visible
        )
    pairs: list[Pair] = []
    step = 1
    with closing(open_sources(visible, infrared, offset, levels=levels)[0]) as frames:
        for index, frame in enumerate(itertools.islice(frames, _MOST_VIDEO_FRAMES)):
            if frame.visible is None or frame.infrared is None or index % step:
                continue
            pairs.append(Pair(frame.name, frame.visible, frame.infrared))
            if len(pairs) > _MOST_PAIRS:  # the length is not known, so thin out as it goes
                pairs, step = pairs[::2], 2 * step
    if not pairs:
        raise InputError("the two sources have no moment in common")
    return [pair for pair in pairs if _sizes(pair) == _sizes(pairs[0])]


def fit_to_pairs(pairs: Sequence[Pair]) -> Fit:
    """Line up the pairs' edges."""
    alignment = align_cameras([pair.visible for pair in pairs], [pair.infrared for pair in pairs])
    remark = (
        f"Visible to infrared, from {len(pairs)} pairs. The match has a strength of"
        f" {alignment.strength:.1f}; up to {SURE_ABOVE:g} could be chance."
    )
    return Fit(alignment.homography, remark, alignment.is_sure)


def fit_to_points(path: Path, pairs: Sequence[Pair]) -> Fit:
    """Fit to a file of points. Any ``pairs`` tell the image sizes that they are for."""
    matrix, errors = fit_homography(path)
    visible_size, infrared_size = _sizes(pairs[0]) if pairs else (None, None)
    remark = (
        f"Visible to infrared, from {len(errors)} points. In infrared pixels they are off by"
        f" {errors.mean():.2f} on average, and point {errors.argmax() + 1} by {errors.max():.2f}."
    )
    return Fit(Homography(matrix.tolist(), visible_size, infrared_size), remark)


def write_overlay(pairs: Sequence[Pair], homography: Homography, out: Path | None) -> Path:
    """Draw some registered pairs into a new file, beside ``out`` if there is one."""
    shown = _spread(pairs, _PAIRS_SHOWN)
    visible_size, infrared_size = _sizes(pairs[0])
    registration = Registration.between(visible_size, infrared_size, homography, pairs[0].name)
    pictures = [
        drawing.edges_on(*registration.align(pair.visible, pair.infrared)) for pair in shown
    ]
    stem = out.with_suffix("") if out else new_folder("register") / "overlay"
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"{stem}{ending}.jpg") for ending in endings)
    path = next(path for path in paths if not path.exists() and path != out)
    titles = [pair.name for pair in shown]
    write_image(path, drawing.sheet(pictures, columns=1, width=1280, titles=titles))
    return path


def _read_commonest(
    files: Sequence[ImagePair], levels: ThermalLevels, source: object
) -> list[Pair]:
    complete = [
        (file.name, file.visible, file.infrared) for file in files if file.visible and file.infrared
    ]
    by_sizes: dict[tuple[Size, Size], list[tuple[str, str, str]]] = defaultdict(list)
    for name, visible, infrared in _spread(complete, _MOST_HEADERS):
        with _logging_broken_images():
            by_sizes[read_size(visible), read_size(infrared)].append((name, visible, infrared))
    if len(by_sizes) > 1:
        log.warning(
            "%s: its images have several sizes; the homography is for the commonest", source
        )
    pairs = []
    for name, visible, infrared in _spread(
        max(by_sizes.values(), key=len, default=[]), _MOST_PAIRS
    ):
        with _logging_broken_images():
            pairs.append(Pair(name, as_visible(visible), as_infrared(infrared, levels)))
    if not pairs:
        raise InputError(f"{source}: holds no pair of images that can be read")
    return pairs


@contextmanager
def _logging_broken_images() -> Iterator[None]:
    try:
        yield
    except BrokenImageError as error:
        log.warning("%s", error)


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most ``count`` of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _sizes(pair: Pair) -> tuple[Size, Size]:
    return size_of(pair.visible), size_of(pair.infrared)
