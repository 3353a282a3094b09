"""Casting all the convolutions' weights to 16 bits in a few launches.

Autocast spends one launch on each weight, and another on each gradient. The values are the same.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def cast_convolutions(model: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Differentiable copies of their trainable parameters, for ``torch.func.functional_call``."""
    parameters = {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d)
        for name, parameter in layer.named_parameters(prefix)
        if parameter.requires_grad
    }
    if not parameters:
        return {}
    return dict(zip(parameters, _CastAll.apply(dtype, *parameters.values()), strict=True))


def _cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *parameters: Tensor) -> tuple[Tensor, ...]:
        return tuple(_cast_all(parameters, dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_cast_all(gradients, torch.float32)
