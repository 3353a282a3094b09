"""Fused ops and drop-in layers. ``ops.reference`` has the same functions in plain PyTorch."""

from ivyolo.ops import reference
from ivyolo.ops._backend import use_backend
from ivyolo.ops.assign import Assignment, assign_labels
from ivyolo.ops.attention import ShuffleAttention, shuffle_attention
from ivyolo.ops.bi_fusion import BiFusion
from ivyolo.ops.conv import Conv
from ivyolo.ops.cross import cross_fusion
from ivyolo.ops.folding import fold
from ivyolo.ops.fusion import WeightedFusion, weighted_fusion
from ivyolo.ops.iou import box_iou_rotated, paired_box_iou_rotated
from ivyolo.ops.nms import nms_rotated, nms_rotated_padded
from ivyolo.ops.pool import ShuffleSPP, pyramid_max_pool

__all__ = [
    "Assignment",
    "BiFusion",
    "Conv",
    "ShuffleAttention",
    "ShuffleSPP",
    "WeightedFusion",
    "assign_labels",
    "box_iou_rotated",
    "cross_fusion",
    "fold",
    "nms_rotated",
    "nms_rotated_padded",
    "paired_box_iou_rotated",
    "pyramid_max_pool",
    "reference",
    "shuffle_attention",
    "use_backend",
    "weighted_fusion",
]
