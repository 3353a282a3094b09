"""Every op in plain PyTorch, with the contract of its namesake in :mod:`ivyolo.ops`."""

from ivyolo.ops.reference.assign import assign_labels
from ivyolo.ops.reference.iou import box_iou_rotated, paired_box_iou_rotated
from ivyolo.ops.reference.layers import (
    cross_fusion,
    pyramid_max_pool,
    shuffle_attention,
    weighted_fusion,
)
from ivyolo.ops.reference.nms import nms_rotated, nms_rotated_padded

__all__ = [
    "assign_labels",
    "box_iou_rotated",
    "cross_fusion",
    "nms_rotated",
    "nms_rotated_padded",
    "paired_box_iou_rotated",
    "pyramid_max_pool",
    "shuffle_attention",
    "weighted_fusion",
]
