"""The calls that the kernels take, and the one place where the CPU's or the GPU's are chosen.

A kernel checks and allocates nothing. Its maps are dense, share a dtype and a layout, and it fills
the results that it is handed. Parameters and their gradients have the maps' ``acc_dtype``.
An op whose only kernel is the CPU's makes its call in its own file.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ivyolo.ops import _cuda_launchers, _native


class LayerKernels(Protocol):
    """Implemented by ``ivyolo._cpu`` (csrc/cpu.cpp) and by ``ivyolo.ops._triton``."""

    def weighted_fusion(
        self, *, inputs: Sequence[Tensor], weights: Tensor, out: Tensor, eps: float
    ) -> None: ...

    def weighted_fusion_backward(
        self,
        *,
        grad: Tensor,
        inputs: Sequence[Tensor],
        weights: Tensor,
        grad_inputs: Sequence[Tensor],
        grad_weights: Tensor,
        eps: float,
    ) -> None: ...

    def cross_fusion(
        self, *, inputs: Sequence[Tensor], weights: Tensor, outs: Sequence[Tensor], eps: float
    ) -> None:
        """``inputs`` are visible, infrared and top-down, and ``outs`` visible and infrared."""

    def cross_fusion_backward(
        self,
        *,
        grads: Sequence[Tensor],
        inputs: Sequence[Tensor],
        weights: Tensor,
        grad_inputs: Sequence[Tensor],
        grad_weights: Tensor,
        eps: float,
    ) -> None: ...

    def pyramid_max_pool(
        self, *, x: Tensor, out: Tensor, channels_last: bool, radius: int
    ) -> None: ...

    def pyramid_max_pool_backward(
        self, *, grad: Tensor, out: Tensor, grad_x: Tensor, channels_last: bool, radius: int
    ) -> None: ...

    def shuffle_attention(
        self,
        *,
        x: Tensor,
        parameters: Sequence[Tensor],
        out: Tensor,
        channels_last: bool,
        eps: float,
    ) -> None:
        """``parameters`` are the channel gate's weight and bias, then the spatial gate's."""

    def shuffle_attention_backward(
        self,
        *,
        grad: Tensor,
        x: Tensor,
        parameters: Sequence[Tensor],
        grad_x: Tensor,
        plane_grads: Tensor,
        channels_last: bool,
        eps: float,
    ) -> None:
        """``plane_grads`` ``[N, C, 2]`` is each plane's term in its parameters' gradients."""

    def batch_norm_silu(
        self,
        *,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        batches: Tensor | None,
        out: Tensor,
        statistics: Tensor,
        momentum: float,
        eps: float,
    ) -> None:
        """The maps are channels-last. See kernels/cpu/layers/norm.h."""

    def batch_norm_silu_backward(
        self,
        *,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        statistics: Tensor,
        grad_x: Tensor,
        grad_weight: Tensor,
        grad_bias: Tensor,
        grad_row_stride: int,
        eps: float,
    ) -> None: ...


class BoxKernels(Protocol):
    """Implemented by ``ivyolo._cpu`` and by ``ivyolo.ops._cuda_launchers``.

    Boxes and scores are contiguous, and float32 or float64. Labels and indices are int64.
    """

    def box_iou(self, *, boxes1: Tensor, boxes2: Tensor, out: Tensor) -> None: ...

    def paired_box_iou(self, *, boxes1: Tensor, boxes2: Tensor, out: Tensor) -> None: ...

    def paired_box_iou_backward(
        self, *, grad: Tensor, boxes1: Tensor, boxes2: Tensor, grad1: Tensor, grad2: Tensor
    ) -> None: ...

    def nms(
        self,
        *,
        boxes: Tensor,
        scores: Tensor,
        labels: Tensor | None,
        kept: Tensor,
        iou_threshold: float,
    ) -> int:
        """For one image. Returns how many indices it wrote to the front of ``kept``."""

    def nms_padded(
        self,
        *,
        boxes: Tensor,
        scores: Tensor,
        labels: Tensor | None,
        kept: Tensor,
        counts: Tensor,
        iou_threshold: float,
        score_threshold: float,
    ) -> None: ...

    def pick_anchors(
        self,
        *,
        scores: Tensor,
        boxes: Tensor,
        targets: Tensor,
        labels: Tensor,
        anchors: Tensor,
        ious: Tensor,
        alignments: Tensor,
        ignored: Tensor,
        height: int,
        width: int,
        first_stride: int,
        levels: int,
        min_side: float,
    ) -> None:
        """See kernels/assignment.h."""


def layer_kernels(x: Tensor) -> LayerKernels:
    return _native.load("triton" if _native.on_gpu(x) else "cpu")


def box_kernels(boxes: Tensor) -> BoxKernels:
    return _cuda_launchers if _native.on_gpu(boxes) else _native.load("cpu")
