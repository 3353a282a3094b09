"""The ends of the detection heads as two GPU kernels: every anchor's scores, and chosen boxes.

Their reference, which the CPU runs, is in ``inference/heads.py``, as it needs the model's decoding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ivyolo.ops import _checks, _native
from ivyolo.ops._registry import register

_FLOAT32 = frozenset({torch.float32})


def class_scores(features: Sequence[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    """``sigmoid(linear(features))`` at every anchor, as ``[B, A, classes]`` in float32.

    ``features`` holds a map ``[B, width, H, W]`` for each level, each half the size of the one
    before. ``weight`` is ``[levels, classes, width]`` and ``bias`` ``[levels, classes]``.
    """
    return _scores_op(list(features), weight, bias)


def decode_boxes(
    features: Sequence[Tensor], weight: Tensor, bias: Tensor, anchors: Tensor, chosen: Tensor
) -> Tensor:
    """The boxes ``[B, K, 5]`` that ``linear(features)`` describes at the anchors ``chosen``.

    ``weight`` gives the bins of the four sides, and then an angle if boxes are rotated. ``anchors``
    is ``[A, 3]``, and ``chosen`` ``[B, K]`` indexes it. The rest is as in :func:`class_scores`.
    """
    return _decode_op(list(features), weight, bias, anchors, chosen)


def _check(features: Sequence[Tensor], weight: Tensor, bias: Tensor) -> int:
    """Refuse what the kernels cannot take. Returns the number of anchors."""
    _checks.tensor("weight", weight, dtypes=_FLOAT32)
    if weight.dim() != 3 or not features or weight.shape[0] != len(features):
        raise ValueError(f"weight has shape {list(weight.shape)}, for {len(features)} levels")
    _checks.tensor("bias", bias, weight, weight.shape[:2], _FLOAT32)
    _checks.feature_map("features[-1]", features[-1])
    batch, _, height, width = features[-1].shape
    for level, x in enumerate(features):
        scale = 2 ** (len(features) - 1 - level)
        shape = batch, weight.shape[2], height * scale, width * scale
        _checks.tensor(f"features[{level}]", x, weight, shape, _checks.FLOATS - {torch.float64})
    return sum(x.shape[2] * x.shape[3] for x in features)


def _dense_on_gpu(features: Sequence[Tensor]) -> list[Tensor]:
    if not _native.on_gpu(features[0]):
        raise RuntimeError("the heads' kernels run on GPUs only")
    return [x.contiguous(memory_format=torch.channels_last) for x in features]


def _allocate_scores(features: Sequence[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    anchor_count = _check(features, weight, bias)
    shape = features[0].shape[0], anchor_count, weight.shape[1]
    return torch.empty(shape, dtype=torch.float32, device=weight.device)


def _scores(features: Sequence[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    from ivyolo.ops._triton import heads

    out = _allocate_scores(features, weight, bias)
    heads.class_scores(
        features=_dense_on_gpu(features),
        weight=weight.contiguous(),
        bias=bias.contiguous(),
        out=out,
    )
    return out


def _allocate_boxes(
    features: Sequence[Tensor], weight: Tensor, bias: Tensor, anchors: Tensor, chosen: Tensor
) -> Tensor:
    anchor_count = _check(features, weight, bias)
    if weight.shape[1] < 4 or weight.shape[1] % 4 > 1:
        raise ValueError(f"weight has {weight.shape[1]} outputs, not 4 * bins and perhaps an angle")
    _checks.tensor("anchors", anchors, weight, (anchor_count, 3), _FLOAT32)
    shape = features[0].shape[0], chosen.shape[-1]
    _checks.tensor("chosen", chosen, weight, shape, frozenset({torch.int64}))
    return torch.empty((*shape, 5), dtype=torch.float32, device=weight.device)


def _decode(
    features: Sequence[Tensor], weight: Tensor, bias: Tensor, anchors: Tensor, chosen: Tensor
) -> Tensor:
    from ivyolo.ops._triton import heads

    out = _allocate_boxes(features, weight, bias, anchors, chosen)
    heads.decode_boxes(
        features=_dense_on_gpu(features),
        weight=weight.contiguous(),
        bias=bias.contiguous(),
        anchors=anchors.contiguous(),
        chosen=chosen.contiguous(),
        out=out,
    )
    return out


_scores_op = register(
    "_class_scores(Tensor[] features, Tensor weight, Tensor bias) -> Tensor",
    kernel=_scores,
    fake=_allocate_scores,
)
_decode_op = register(
    "_decode_boxes(Tensor[] features, Tensor weight, Tensor bias, Tensor anchors, Tensor chosen)"
    " -> Tensor",
    kernel=_decode,
    fake=_allocate_boxes,
)
