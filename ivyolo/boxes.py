"""Conversions of boxes.

A box is ``(cx, cy, w, h, angle)`` in pixels and radians, the angle turning from +x towards +y,
which is clockwise on screen. Every function keeps leading dimensions, and widens half precision.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)
RotatedRect = tuple[tuple[float, float], tuple[float, float], float]


def _floats(name: str, values: Tensor, *tail: int) -> Tensor:
    values = torch.as_tensor(values)
    if values.shape[-len(tail) :] != tail:
        raise ValueError(f"{name} has shape {list(values.shape)}, but must end in {list(tail)}")
    return values.to(torch.promote_types(values.dtype, torch.float32))


def rotate(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """The vector ``(x, y)`` rotated by ``angle``."""
    cos, sin = angle.cos(), angle.sin()
    return x * cos - y * sin, x * sin + y * cos


def to_corners(boxes: Tensor) -> Tensor:
    """``[..., 4, 2]``: clockwise on screen, from the corner that is top left at angle 0."""
    cx, cy, w, h, angle = _floats("boxes", boxes, 5)[..., None, :].unbind(-1)
    x, y = rotate(torch.cat((-w, w, w, -w), -1) / 2, torch.cat((-h, -h, h, h), -1) / 2, angle)
    return torch.stack((cx + x, cy + y), dim=-1)


def from_corners(corners: Tensor) -> Tensor:
    """The smallest box round four points ``[..., 4, 2]``, in any order. Undoes ``to_corners``."""
    corners = _floats("corners", corners, 4, 2)
    origin = corners[..., 0, :].double()
    points = corners.double() - origin[..., None, :]
    # The smallest box has a side along an edge of the hull, which joins one of these six pairs.
    edges = points[..., [1, 2, 3, 3, 2, 3], :] - points[..., [0, 1, 2, 0, 0, 1], :]
    if torch.compiler.is_exporting():  # ONNX Runtime has no float64 arctangent
        edges = edges.float()
    angles = torch.atan2(edges[..., 1], edges[..., 0]).double()
    x, y = rotate(points[..., None, :, 0], points[..., None, :, 1], -angles[..., None])
    fits = from_xyxy(torch.stack((x.amin(-1), y.amin(-1), x.amax(-1), y.amax(-1)), dim=-1))
    cx, cy = rotate(fits[..., 0], fits[..., 1], angles)
    centres = origin[..., None, :] + torch.stack((cx, cy), dim=-1)
    boxes = torch.cat((centres, fits[..., 2:4], angles[..., None]), dim=-1)
    areas = boxes[..., 2] * boxes[..., 3]
    areas[..., 0] *= 1 - 1e-3  # a rectangle's four sides tie, and rounding must not decide
    best = areas.argmin(-1)[..., None, None]
    return boxes.take_along_dim(best, dim=-2).squeeze(-2).to(corners.dtype)


def to_xyxy(boxes: Tensor) -> Tensor:
    """``[..., 4]``: left, top, right and bottom of the upright box round each box."""
    corners = to_corners(boxes)
    return torch.cat((corners.amin(-2), corners.amax(-2)), dim=-1)


def from_xyxy(xyxy: Tensor) -> Tensor:
    """Upright boxes from ``[..., 4]``: left, top, right and bottom."""
    low, high = _floats("xyxy", xyxy, 4).split(2, dim=-1)
    return torch.cat(((low + high) / 2, high - low, torch.zeros_like(low[..., :1])), dim=-1)


def _scale_angle(boxes: Tensor, factor: float) -> Tensor:
    boxes = _floats("boxes", boxes, 5)
    return torch.cat((boxes[..., :4], (boxes[..., 4:].double() * factor).to(boxes.dtype)), dim=-1)


def to_torchvision(boxes: Tensor) -> Tensor:
    """torchvision's ``cxcywhr``, which is detectron2's ``XYWHA_ABS``: degrees, anticlockwise."""
    return _scale_angle(boxes, -180 / math.pi)


def from_torchvision(boxes: Tensor) -> Tensor:
    """Undoes :func:`to_torchvision`."""
    return _scale_angle(boxes, -math.pi / 180)


to_detectron2, from_detectron2 = to_torchvision, from_torchvision


def to_opencv(boxes: Tensor) -> list[RotatedRect]:
    """``[N, 5]`` as OpenCV's rotated rectangles: ``((cx, cy), (w, h), degrees)``."""
    rows = _scale_angle(boxes, 180 / math.pi).reshape(-1, 5).tolist()
    return [((cx, cy), (w, h), angle) for cx, cy, w, h, angle in rows]


def from_opencv(rectangles: Iterable[tuple[Sequence[float], Sequence[float], float]]) -> Tensor:
    """Undoes :func:`to_opencv`."""
    rows = [(*centre, *size, math.radians(angle)) for centre, size, angle in rectangles]
    return torch.tensor(rows, dtype=torch.float32).reshape(-1, 5)


def align_angles(boxes: Tensor, near: Tensor) -> Tensor:
    """The same boxes, written with the angle that is closest to ``near`` ``[...]``."""
    cx, cy, w, h, angle = _floats("boxes", boxes, 5).unbind(-1)
    quarters = ((near - angle) / (math.pi / 2)).round()
    odd = quarters % 2 == 1
    fields = cx, cy, h.where(odd, w), w.where(odd, h), angle + quarters * (math.pi / 2)
    return torch.stack(torch.broadcast_tensors(*fields), dim=-1)


def to_long_edge(boxes: Array) -> Array:
    """The same boxes with ``w >= h`` and ``-pi/2 <= angle < pi/2``: mmrotate's ``le90``.

    The angle is then the direction of the long side, so it follows an object as that turns. A box
    that already has this form is returned unchanged. A numpy array gives a numpy array.
    """
    library: Any = np if isinstance(boxes, np.ndarray) else torch
    values = boxes if library is np else _floats("boxes", torch.as_tensor(boxes), 5)
    cx, cy, w, h, angle = (values[..., field] for field in range(5))
    is_tall = h > w
    angle = library.where(is_tall, angle + math.pi / 2, angle)
    wrapped = angle - library.floor(angle / math.pi + 0.5) * math.pi
    # Rounding can leave the range at either end, where the direction is that of -pi/2.
    wrapped = library.where(abs(wrapped) >= math.pi / 2, -math.pi / 2, wrapped)
    angle = library.where(abs(angle) < math.pi / 2, angle, wrapped)
    long_side, short_side = library.where(is_tall, h, w), library.where(is_tall, w, h)
    return library.stack((cx, cy, long_side, short_side, angle), -1)


def rescale(boxes: Tensor, x: float, y: float) -> Tensor:
    """Boxes in an image resized by these factors, which for rotated boxes must be nearly equal."""
    return boxes * boxes.new_tensor([x, y, x, y, 1])


def project(points: Tensor, homography: Tensor) -> Tensor:
    """Points ``[..., 2]`` through a 3 x 3 homography."""
    matrix = torch.as_tensor(homography, dtype=torch.float64, device=points.device)
    mapped = points.double() @ matrix[:, :2].T + matrix[:, 2]
    return (mapped[..., :2] / mapped[..., 2:]).to(points.dtype)


def enclose(corners: Tensor, rotated: bool) -> Tensor:
    """The smallest rotated, or upright, box round each four points."""
    if rotated:
        return from_corners(corners)
    return from_xyxy(torch.cat((corners.amin(-2), corners.amax(-2)), dim=-1))


def probiou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """One minus the Hellinger distance of the boxes seen as Gaussians. Broadcasts.

    This is ProbIoU (Llerena et al., 2021), which some published scores and losses use in place of
    the IoU. The two differ by up to 0.3.
    """
    first, second = _floats("boxes1", boxes1, 5), _floats("boxes2", boxes2, 5)
    # The summed covariance, in the first box's axes.
    (w1, h1), (w2, h2) = ((b[..., 2:4].square() / 12).unbind(-1) for b in (first, second))
    angle_gap = second[..., 4] - first[..., 4]
    cos, sin = angle_gap.cos(), angle_gap.sin()
    xx, yy = w1 + w2 * cos**2 + h2 * sin**2, h1 + w2 * sin**2 + h2 * cos**2
    xy = (w2 - h2) * cos * sin
    x, y = rotate(second[..., 0] - first[..., 0], second[..., 1] - first[..., 1], -first[..., 4])

    determinant = xx * yy - xy**2
    centre_term = (yy * x**2 + xx * y**2 - 2 * xy * x * y) / (determinant + eps) / 4
    areas = (first[..., 2] * first[..., 3] * second[..., 2] * second[..., 3]).abs()
    shape_term = torch.log(determinant / (areas / 36 + eps) + eps) / 2
    return 1 - torch.sqrt(eps - torch.expm1(-(centre_term + shape_term).clamp(eps, 100)))
