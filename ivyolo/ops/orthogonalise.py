"""Muon's orthogonalisation of many small matrices, as one CPU kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ivyolo.ops import _checks, _cpu_conv, _native
from ivyolo.ops._backend import use_cpu_kernel
from ivyolo.ops._registry import register


def has_kernel(flat: Tensor) -> bool:
    """Whether to use :func:`orthogonalise_`. Its products are tuned where the convolutions' are."""
    return use_cpu_kernel(flat) and _cpu_conv.supports(torch.float32)


def _check(
    flat: Tensor,
    rows: Sequence[int],
    columns: Sequence[int],
    scales: Sequence[float],
    coefficients: Sequence[float],
    steps: int,
    bfloat16: bool,
) -> None:
    _checks.on_cpu("flat", flat, frozenset({torch.float32}))
    if not len(rows) == len(columns) == len(scales) or min([1, *rows, *columns]) < 1:
        raise ValueError("each matrix needs a scale, and one or more rows and columns")
    size = sum(r * c for r, c in zip(rows, columns, strict=True))
    if flat.shape != (size,) or not flat.is_contiguous():
        raise ValueError(f"flat has shape {list(flat.shape)}, but must be a dense [{size}]")
    if len(coefficients) != 3:
        raise ValueError(f"there must be 3 coefficients, not {len(coefficients)}")


def _orthogonalise(*arguments: object) -> None:
    _check(*arguments)  # type: ignore[arg-type]
    _native.load("cpu").orthogonalise(*arguments)


# `flat` holds matrices of `rows` by `columns`, one after another. Each is divided by its Frobenius
# norm, becomes (a + b G + c G^2) x `steps` times, where G is its Gram matrix, and is multiplied by
# its scale. With `bfloat16` the factors of each product may be rounded to that.
orthogonalise_ = register(
    "_orthogonalise_(Tensor(a!) flat, int[] rows, int[] columns, float[] scales,"
    " float[] coefficients, int steps, bool bfloat16) -> ()",
    kernel=_orthogonalise,
    fake=_check,
)
