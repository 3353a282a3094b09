"""Rotated IoU, in float64.

In the frame of one box, clamping a point to that box maps the other's outline onto the outline of
their intersection. The area is the integral of x dy round the clamped outline.
"""

import torch
from torch import Tensor

from ivyolo.ops import _checks
from ivyolo.ops._tensors import acc_dtype

_LARGEST_ANGLE = 1e12
_PAIRS_AT_ONCE = 1 << 14


def is_valid(boxes: Tensor) -> Tensor:
    positive = (boxes[..., 2:4] > 0).all(-1)
    return boxes.isfinite().all(-1) & positive & (boxes[..., 4].abs() <= _LARGEST_ANGLE)


def _turn(x: Tensor, y: Tensor, angle: Tensor) -> Tensor:
    cos, sin = angle.cos(), angle.sin()
    return torch.stack((x * cos - y * sin, x * sin + y * cos), dim=-1)


def _outline(frame: Tensor, box: Tensor) -> Tensor:
    """The corners of ``box`` in the axes of ``frame``, as ``[..., 4, 2]``."""
    x, y, _, _, angle = (box - frame)[..., None, :].unbind(-1)
    along_w = box[..., 2:3] * box.new_tensor([-0.5, 0.5, 0.5, -0.5])
    along_h = box[..., 3:4] * box.new_tensor([-0.5, -0.5, 0.5, 0.5])
    return _turn(x, y, -frame[..., 4:5]) + _turn(along_w, along_h, angle)


def _reaches_into(corners: Tensor, box: Tensor) -> Tensor:
    half = box[..., 2:4] / 2
    return ((corners.amin(-2) < half) & (corners.amax(-2) > -half)).all(-1)


def _intersection(corners: Tensor, half: Tensor) -> Tensor:
    start, half = corners[..., None, :], half[..., None, None, :]
    step = corners.roll(-1, dims=-2)[..., None, :] - start

    def clamped(t: Tensor) -> Tensor:
        return torch.maximum(torch.minimum(start + t[..., None] * step, half), -half)

    # Cut each edge where it crosses a side's line. Between cuts the clamped outline is straight.
    with torch.no_grad():
        crossings = torch.cat(((-half - start) / step, (half - start) / step), dim=-1)[..., 0, :]
        cuts = crossings.nan_to_num(0).clamp(0, 1).sort().values
        cuts = torch.cat(
            (torch.zeros_like(cuts[..., :1]), cuts, torch.ones_like(cuts[..., :1])), -1
        )
        dx, dy = clamped(cuts).diff(dim=-2).unbind(-1)
    x, y = clamped((cuts[..., 1:] + cuts[..., :-1]) / 2).unbind(-1)
    # With the pieces' directions held still, this sum is twice the area but has the area's own
    # gradient, and it takes that at midpoints, clear of the clamp's kinks.
    twice = (x * dy - y * dx).sum(-1).sum(-1)
    return twice - twice.detach() / 2


def paired_box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _checks.paired_box_iou_rotated(boxes1, boxes2)
    valid = is_valid(boxes1) & is_valid(boxes2)
    a, b = (torch.where(valid[..., None], boxes.double(), 1.0) for boxes in (boxes1, boxes2))
    # The longer box gives the frame, where it cannot lose its width to rounding.
    swap = a[..., 2:4].amax(-1, keepdim=True) < b[..., 2:4].amax(-1, keepdim=True)
    a, b = b.where(swap, a), a.where(swap, b)
    corners = _outline(a, b)
    meets = valid & _reaches_into(corners, a) & _reaches_into(_outline(b, a), b)
    shared = _intersection(corners, a[..., 2:4] / 2)
    iou = shared / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared)
    iou = iou + (iou.clamp(0, 1) - iou).detach()
    return torch.where(meets, iou, 0.0).to(acc_dtype(boxes1))


@torch.no_grad()
def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _checks.box_iou_rotated(boxes1, boxes2)
    a, b = boxes1.double()[..., :, None, :], boxes2.double()[..., None, :, :]
    distance = torch.hypot(a[..., 0] - b[..., 0], a[..., 1] - b[..., 1])
    near = 2 * distance <= torch.hypot(a[..., 2], a[..., 3]) + torch.hypot(b[..., 2], b[..., 3])
    a, b = torch.broadcast_tensors(a, b)
    out = torch.zeros_like(near, dtype=acc_dtype(boxes1), memory_format=torch.contiguous_format)
    for part in near.nonzero().split(_PAIRS_AT_ONCE):
        pairs = part.unbind(-1)
        out[pairs] = paired_box_iou_rotated(a[pairs], b[pairs]).to(out.dtype)
    return out
