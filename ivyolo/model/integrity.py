"""Checks that stored weights are undamaged."""

import hashlib
import json
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_DAMAGED_RUN = 16  # consecutive zeros, which training never leaves in a weight


def checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of the metadata, and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_numbers(tensors: Mapping[str, Tensor], allow_infinity: bool) -> None:
    """Raise ValueError for a NaN, or for an infinity unless that is allowed."""
    for name, tensor in tensors.items():
        # A sum is quick, and is finite only if every value is.
        if math.isfinite(tensor.sum()):
            continue
        if tensor.isnan().any():
            raise ValueError(f"{name} holds NaN")
        if not allow_infinity and tensor.isinf().any():
            raise ValueError(f"{name} holds infinity")


def check_not_zeroed(weights: Mapping[str, Tensor]) -> None:
    """Raise ValueError for a block of zeros, as a broken download or copy leaves.

    This is all that can be done for format 1, which has no checksum. Only tensors that start
    without zeros are looked at: convolution weights, and batch norm's scales and variances.
    """
    for name, tensor in weights.items():
        if name.endswith(".box.weight"):
            tensor = tensor[: len(tensor) // 4 * 4]  # the angle's row starts as zeros
        elif not name.endswith((".weight", ".running_var")):
            continue
        nonzero = np.flatnonzero(tensor.float().numpy())
        gaps = np.diff(nonzero, prepend=-1, append=tensor.numel())
        if gaps.max() > _DAMAGED_RUN:
            raise ValueError(f"{name} holds a block of zeros")
