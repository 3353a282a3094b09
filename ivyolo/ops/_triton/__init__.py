"""The ``LayerKernels`` of a GPU (see ``ops/_kernels.py``): Triton kernels and their launchers.

Launch settings depend on the dtype, the layout and the channels alone, so a new image size does
not recompile. No kernel uses atomics: sums have a fixed order, and repeat from run to run.
"""

from ivyolo.ops._triton.attention import shuffle_attention, shuffle_attention_backward
from ivyolo.ops._triton.common import probe
from ivyolo.ops._triton.fusion import (
    cross_fusion,
    cross_fusion_backward,
    weighted_fusion,
    weighted_fusion_backward,
)
from ivyolo.ops._triton.norm import batch_norm_silu, batch_norm_silu_backward
from ivyolo.ops._triton.pool import pyramid_max_pool, pyramid_max_pool_backward

__all__ = [
    "batch_norm_silu",
    "batch_norm_silu_backward",
    "cross_fusion",
    "cross_fusion_backward",
    "probe",
    "pyramid_max_pool",
    "pyramid_max_pool_backward",
    "shuffle_attention",
    "shuffle_attention_backward",
    "weighted_fusion",
    "weighted_fusion_backward",
]
