"""One pair's way into the network's pixels, and its boxes' way back to each camera's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivyolo import boxes as geometry
from ivyolo.errors import BrokenImageError, InputError
from ivyolo.imaging.images import ImageLike, Size, as_infrared, as_visible, size_of
from ivyolo.imaging.preparation import fitted, pack
from ivyolo.imaging.registration import Registration
from ivyolo.inference.detections import Detections
from ivyolo.inference.engine import Limits, Selection
from ivyolo.inference.source_images import SourceImages
from ivyolo.model.input_settings import InputSettings

CameraSizes = tuple[Size | None, ...]  # visible, infrared


class Pair(NamedTuple):
    """Two images, lined up and packed for an engine."""

    packed: np.ndarray  # [H, W, 4] uint8
    registration: Registration | None  # None where `packed` is in the pixels of every camera
    sizes: CameraSizes
    images: SourceImages


class Objects(NamedTuple):
    """The objects in one packed image, best first, in its pixels."""

    boxes: np.ndarray  # [N, 5] float32
    scores: np.ndarray  # [N] float32
    labels: np.ndarray  # [N] int64
    truncated: bool


def check_cameras(cameras: str, has_visible: bool, has_infrared: bool) -> None:
    """Refuse input that leaves a network for ``cameras`` with nothing to look at."""
    if not has_visible and not has_infrared:
        raise InputError("visible and infrared are both None; a pair needs at least one image")
    if not {"visible": has_visible, "infrared": has_infrared}.get(cameras, True):
        raise InputError(f"this network reads the {cameras} camera alone, and that one is absent")


def load_pair(
    visible: ImageLike | None,
    infrared: ImageLike | None,
    inputs: InputSettings,
    cameras: str,
    subject: object,
    usual_sizes: CameraSizes = (None, None),
) -> Pair:
    """Read, level, register and pack a pair. ``subject`` names it in errors.

    ``usual_sizes`` are the sizes of a stream's frames. With them a pair that lacks a camera is
    registered like its neighbours, and its boxes stay in the same pixels as theirs.
    """
    try:
        check_cameras(cameras, visible is not None, infrared is not None)
        rgb = None if visible is None else as_visible(visible)
        grey = None if infrared is None else as_infrared(infrared, inputs.thermal)
    except InputError as error:
        if isinstance(error, BrokenImageError):  # it names the file
            raise
        raise InputError(f"{subject}: {error}") from None
    homography = inputs.homography
    images = SourceImages(visible, infrared, inputs.thermal)
    visible_size = usual_sizes[0] if rgb is None else size_of(rgb)
    infrared_size = usual_sizes[1] if grey is None else size_of(grey)
    if homography and infrared_size is None and visible_size == homography.visible_size:
        infrared_size = homography.infrared_size  # so that the network sees the view it learnt on
    sizes = visible_size, infrared_size

    if not visible_size or not infrared_size or (not homography and visible_size == infrared_size):
        return Pair(pack(rgb, grey), None, sizes, images)
    registration = Registration.between(visible_size, infrared_size, homography, subject)
    return Pair(pack(*registration.align(rgb, grey)), registration, sizes, images)


def unpack_selection(
    selection: Selection, size: Size, image_size: int, limits: Limits, rotated: bool
) -> list[Objects]:
    """The objects of each image of a batch, in the pixels of packed images of ``size``.

    The network has just emptied the caches, so each kind of numpy call costs about 10 µs here.
    That is why short columns are looked at as lists.
    """
    extent, scale = _extent_and_scale(size, image_size)
    boxes, scores, labels = (
        selection.boxes.numpy(),
        selection.scores.numpy(),
        selection.labels.numpy(),
    )
    results = []
    for image, candidate_count in enumerate(selection.candidate_counts.tolist()):
        count = labels.shape[1] - labels[image].tolist().count(-1)
        truncated = count > limits.max_detections or candidate_count > limits.max_candidates
        rows = image, slice(min(count, limits.max_detections))
        in_source, inside = undo_resize(boxes[rows], extent, scale, rotated)
        kept = slice(None) if all(inside.tolist()) else inside
        results.append(Objects(in_source[kept], scores[rows][kept], labels[rows][kept], truncated))
    return results


@functools.lru_cache(64)
def _extent_and_scale(size: Size, image_size: int) -> tuple[np.ndarray, np.ndarray]:
    extent = fitted(size, image_size)
    return np.array(extent, np.float32), np.divide(size, extent).astype(np.float32)


def undo_resize(boxes: Any, extent: Any, scale: Any, rotated: bool) -> tuple[Any, Any]:
    """Boxes ``[N, 5]`` in the source image's pixels, and which of them are not in the padding.

    ``extent`` is the width and height that the image had in the network, and ``scale`` leads from
    there back to the source. Upright boxes are clipped to the image. The Detector passes numpy
    arrays, which are quicker for a few boxes, and ONNX export passes tensors.
    """
    xp: Any = torch if isinstance(boxes, Tensor) else np
    centres, sides, angles = boxes[:, :2], boxes[:, 2:4], boxes[:, 4:]
    if rotated:
        inside = centres < extent
    else:
        half_sides = sides * 0.5
        low = xp.maximum(centres - half_sides, extent * 0)
        high = xp.minimum(centres + half_sides, extent)
        centres, sides = (low + high) * 0.5, high - low
        inside = high > low
    boxes = xp.concatenate((centres * scale, sides * scale, angles), axis=1)
    return boxes, inside[:, 0] & inside[:, 1]


def undo_registration(boxes: Tensor, matrix: np.ndarray, rotated: bool) -> Tensor:
    """Boxes in the pixels of the camera that ``matrix`` maps into the common frame."""
    if not np.array_equal(matrix, np.eye(3)):
        inverse = torch.from_numpy(np.linalg.inv(matrix))
        boxes = geometry.enclose(geometry.project(geometry.to_corners(boxes), inverse), rotated)
    return geometry.to_long_edge(boxes) if rotated else boxes


def as_detections(objects: Objects, pair: Pair, names: Sequence[str], rotated: bool) -> Detections:
    """The objects of a packed pair, in each camera's own pixels."""
    registration = pair.registration
    infrared_boxes = None
    if registration is None or registration.is_identity:
        boxes = torch.from_numpy(geometry.to_long_edge(objects.boxes) if rotated else objects.boxes)
    else:
        common = torch.from_numpy(objects.boxes)
        boxes = undo_registration(common, registration.from_visible, rotated)
        infrared_boxes = undo_registration(common, registration.from_infrared, rotated)
    visible_size, infrared_size = pair.sizes
    return Detections(
        boxes=boxes,
        scores=torch.from_numpy(objects.scores),
        labels=torch.from_numpy(objects.labels),
        names=names,
        rotated=rotated,
        truncated=objects.truncated,
        size=visible_size or infrared_size,
        _infrared_boxes=infrared_boxes,
        _infrared_size=infrared_size,
        _images=pair.images,
    )
