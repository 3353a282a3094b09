"""Rotated IoU, in float64 and in operators that ONNX has.

In the frame of one box, clamping a point to that box maps the other's outline onto the outline of
their intersection. The area is the integral of x dy round the clamped outline.

The private functions take boxes field by field, as ``[5, ...]``, and put corners, edges and pieces
of edges in leading dimensions too. The long dimension is then last, where it vectorises.
"""

import math

import torch
from torch import Tensor

from ivyolo.ops import _checks
from ivyolo.ops._tensors import acc_dtype

_LARGEST_ANGLE = 1e12
_PAIRS_AT_ONCE = 1 << 17  # bounds the memory, since a pair that overlaps needs about 1 kB
_EXPORTED_ROWS_AT_ONCE = 128


def is_valid(boxes: Tensor) -> Tensor:
    """False for an empty box: one with a side that is not positive, or a field not finite."""
    x, y, w, h, angle = boxes.double().unbind(-1)
    finite = (x.abs() < math.inf) & (y.abs() < math.inf) & (w < math.inf) & (h < math.inf)
    return finite & (w > 0) & (h > 0) & (angle.abs() <= _LARGEST_ANGLE)


def _corners(box: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
    """The x and the y of the corners of ``box`` in the axes of ``frame``, each ``[4, ...]``."""
    dx, dy = box[0] - frame[0], box[1] - frame[1]
    cos, sin = frame[4].cos(), frame[4].sin()
    centre_x, centre_y = dx * cos + dy * sin, dy * cos - dx * sin
    along_w = torch.stack((-box[2], box[2], box[2], -box[2])) / 2
    along_h = torch.stack((-box[3], -box[3], box[3], box[3])) / 2
    cos, sin = (box[4] - frame[4]).cos(), (box[4] - frame[4]).sin()
    return centre_x + (along_w * cos - along_h * sin), centre_y + (along_w * sin + along_h * cos)


def _reaches_into(x: Tensor, y: Tensor, frame: Tensor) -> Tensor:
    """False if an axis of ``frame`` separates it from the corners ``x, y``, given in its axes."""
    half_w, half_h = frame[2] / 2, frame[3] / 2
    in_x = (x.amin(0) < half_w) & (x.amax(0) > -half_w)
    return in_x & (y.amin(0) < half_h) & (y.amax(0) > -half_h)


def _crossings(start: Tensor, step: Tensor, half: Tensor) -> tuple[Tensor, Tensor]:
    """The two t, rising and held to 0..1, at which ``start + t * step`` is ``half`` from zero."""
    step = torch.where(step == 0, 1.0, step)  # such an edge crosses nothing, and any cut will do
    first, second = ((-half - start) / step).clamp(0, 1), ((half - start) / step).clamp(0, 1)
    return torch.minimum(first, second), torch.maximum(first, second)


def _intersection(x: Tensor, y: Tensor, frame: Tensor) -> Tensor:
    """The area that ``frame`` shares with the box whose corners are ``x, y`` in its axes."""
    half_w, half_h = frame[2] / 2, frame[3] / 2
    step_x, step_y = torch.cat((x[1:], x[:1])) - x, torch.cat((y[1:], y[:1])) - y

    def clamped(t: Tensor) -> tuple[Tensor, Tensor]:
        return (
            torch.maximum(torch.minimum(x + t * step_x, half_w), -half_w),
            torch.maximum(torch.minimum(y + t * step_y, half_h), -half_h),
        )

    # Cut each edge where it crosses a side's line. Between cuts the clamped outline is straight.
    enter_x, leave_x = _crossings(x.detach(), step_x.detach(), half_w.detach())
    enter_y, leave_y = _crossings(y.detach(), step_y.detach(), half_h.detach())
    last_entry, first_exit = torch.maximum(enter_x, enter_y), torch.minimum(leave_x, leave_y)
    cuts = torch.stack(
        (
            torch.zeros_like(x),
            torch.minimum(enter_x, enter_y),
            torch.minimum(last_entry, first_exit),
            torch.maximum(last_entry, first_exit),
            torch.maximum(leave_x, leave_y),
            torch.ones_like(x),
        )
    )
    cut_x, cut_y = clamped(cuts)
    dx, dy = (cut_x[1:] - cut_x[:-1]).detach(), (cut_y[1:] - cut_y[:-1]).detach()
    middle_x, middle_y = clamped((cuts[1:] + cuts[:-1]) / 2)
    # With dx and dy held constant, this sum is twice the area but has the area's own gradient. It
    # is taken at the pieces' midpoints, away from the points where the clamp has no derivative.
    twice = (middle_x * dy - middle_y * dx).sum(0).sum(0)
    return twice - twice.detach() / 2


def _iou(a: Tensor, b: Tensor) -> Tensor:
    """For float64 boxes ``[5, ...]`` that are not empty."""
    # The longer box gives the frame, where it cannot lose its width to rounding.
    swap = torch.maximum(a[2], a[3]) < torch.maximum(b[2], b[3])
    frame, other = torch.where(swap, b, a), torch.where(swap, a, b)
    x, y = _corners(other, frame)
    frame_x, frame_y = _corners(frame, other)
    meets = _reaches_into(x, y, frame) & _reaches_into(frame_x, frame_y, other)
    shared = _intersection(x, y, frame)
    iou = shared / (a[2] * a[3] + b[2] * b[3] - shared)
    iou = iou + (iou.clamp(0, 1) - iou).detach()
    return torch.where(meets, iou, 0.0)


def paired_box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """See :func:`ivyolo.ops.paired_box_iou_rotated`."""
    _checks.paired_box_iou_rotated(boxes1, boxes2)
    valid = is_valid(boxes1) & is_valid(boxes2)
    a = torch.where(valid, boxes1.double().movedim(-1, 0).contiguous(), 1.0)
    b = torch.where(valid, boxes2.double().movedim(-1, 0).contiguous(), 1.0)
    return torch.where(valid, _iou(a, b), 0.0).to(acc_dtype(boxes1))


def _upright_cover(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Left, top, right and bottom round each of ``boxes`` ``[..., 5]``."""
    x, y, w, h, angle = boxes.unbind(-1)
    cos, sin = angle.cos().abs(), angle.sin().abs()
    reach_x, reach_y = (w * cos + h * sin) / 2, (w * sin + h * cos) / 2
    return x - reach_x, y - reach_y, x + reach_x, y + reach_y


def masked_iou_matrix(boxes1: Tensor, boxes2: Tensor, wanted: Tensor | None = None) -> Tensor:
    """The IoUs ``[B, N, M]`` of ``[B, N, 5]`` with ``[B, M, 5]``, and 0 where not ``wanted``.

    Only pairs whose upright covers meet are worked out.
    """
    a, b = boxes1.double(), boxes2.double()
    left1, top1, right1, bottom1 = _upright_cover(a[:, :, None])
    left2, top2, right2, bottom2 = _upright_cover(b[:, None])
    near = (left1 <= right2) & (left2 <= right1) & (top1 <= bottom2) & (top2 <= bottom1)
    near = near & is_valid(a)[:, :, None] & is_valid(b)[:, None]
    if wanted is not None:
        near = near & wanted

    pairs = near.flatten().nonzero()[:, 0]
    rows, columns = a.shape[1], b.shape[1]
    first = pairs // columns
    second = first // rows * columns + (pairs - first * columns)
    fields1, fields2 = a.flatten(0, 1).T, b.flatten(0, 1).T
    values = _iou(fields1.index_select(1, first), fields2.index_select(1, second))
    out = torch.zeros(near.numel(), dtype=acc_dtype(boxes1), device=near.device)
    return out.scatter(0, pairs, values.to(out.dtype)).view(near.shape)


def _exported_matrix(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The loop over rows of :func:`box_iou_rotated`, in a form that holds for any number."""
    batch, rows, _ = boxes1.shape
    # Empty boxes fill up the last block of rows, and the columns if there are none.
    boxes1 = torch.cat((boxes1, boxes1.new_zeros(batch, _EXPORTED_ROWS_AT_ONCE, 5)), dim=1)
    boxes2 = torch.cat((boxes2, boxes2.new_zeros(batch, 1, 5)), dim=1)

    def unfinished(block: Tensor, out: Tensor) -> Tensor:
        return block[0] < rows

    def fill_block(block: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        ious = masked_iou_matrix(boxes1.index_select(1, block), boxes2)
        return block + _EXPORTED_ROWS_AT_ONCE, out.scatter(1, block[:, None].expand_as(ious), ious)

    first_block = torch.arange(_EXPORTED_ROWS_AT_ONCE, device=boxes1.device)
    out = boxes1.new_zeros(batch, boxes1.shape[1], boxes2.shape[1], dtype=acc_dtype(boxes1))
    _, out = torch.while_loop(unfinished, fill_block, (first_block, out))
    return out[:, :rows, :-1]


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """See :func:`ivyolo.ops.box_iou_rotated`."""
    _checks.box_iou_rotated(boxes1, boxes2)
    batch, rows, columns = math.prod(boxes1.shape[:-2]), boxes1.shape[-2], boxes2.shape[-2]
    a, b = boxes1.detach().reshape(batch, rows, 5), boxes2.detach().reshape(batch, columns, 5)
    if torch.compiler.is_exporting():
        out = _exported_matrix(a, b)
    else:
        rows_at_once = max(_PAIRS_AT_ONCE // max(batch * columns, 1), 1)
        out = torch.cat([masked_iou_matrix(part, b) for part in a.split(rows_at_once, 1)], dim=1)
    return out.reshape(*boxes1.shape[:-1], columns)
