"""Muon (Jordan et al. 2024): Nesterov momentum, with each weight's update orthogonalised.

The update is scaled to the size of an AdamW step (Liu et al. 2025, "Muon is Scalable for LLM
Training"), so that the two share a learning rate. ``torch.optim.Muon`` takes only 2-D weights, and
one at a time; here convolutions are matrices of outputs by inputs, and are worked on in batches.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ivyolo.ops import orthogonalise as fused
from ivyolo.ops.reference.orthogonalise import COEFFICIENTS, STEPS, orthogonalise
from ivyolo.training.flat_buffer import FlatBuffer

_ADAMW_UPDATE_RMS = 0.2
_FEWEST_PRODUCTS_FOR_16_BITS = 1 << 21  # a smaller product is faster in float32 on a CPU


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return weight.shape[0], weight.numel() // weight.shape[0]


def _update_scale(shape: tuple[int, int]) -> float:
    return _ADAMW_UPDATE_RMS * math.sqrt(max(shape))


class _MatrixBatch:
    """Weights that lie one after another in a flat tensor, and are orthogonalised together.

    Where their shapes differ they are padded with zeros, which leaves each one's result as it is.
    """

    def __init__(self, weights: Sequence[Tensor], dtype: torch.dtype) -> None:
        shapes = [_matrix_shape(weight) for weight in weights]
        device = weights[0].device
        self.size = sum(weight.numel() for weight in weights)
        count, rows, columns = len(shapes), max(r for r, _ in shapes), max(c for _, c in shapes)
        self._shape = count, rows, columns
        is_small = count * rows * rows * columns < _FEWEST_PRODUCTS_FOR_16_BITS
        self._dtype = torch.float32 if is_small else dtype
        scales = [_update_scale(shape) for shape in shapes]
        self._scales = torch.tensor(scales, device=device).view(-1, 1, 1)
        self._positions = None  # of the flat values, in the padded batch
        if len(set(shapes)) > 1:
            slots = torch.arange(math.prod(self._shape)).view(self._shape)
            used = [slots[n, :r, :c].flatten() for n, (r, c) in enumerate(shapes)]
            self._positions = torch.cat(used).to(device)

    def orthogonalise_(self, flat: Tensor) -> None:
        values = flat.to(self._dtype)
        if self._positions is None:
            result = orthogonalise(values.view(self._shape))
            flat.view(self._shape).copy_(result).mul_(self._scales)
        else:
            padded = values.new_zeros(math.prod(self._shape))
            padded.index_copy_(0, self._positions, values)
            result = orthogonalise(padded.view(self._shape)) * self._scales
            torch.index_select(result.flatten(), 0, self._positions, out=flat)


class MuonWeights:
    """The weights of one parameter group, with their momentum.

    With ``pad``, weights of similar size share a batch. That suits a GPU, where a launch costs more
    than the arithmetic on the padding. Without it only equal shapes do.
    """

    def __init__(self, weights: Sequence[Tensor], dtype: torch.dtype, pad: bool) -> None:
        batches: dict[Hashable, list[Tensor]] = defaultdict(list)
        for weight in weights:
            rows, columns = _matrix_shape(weight)
            size_class = math.ceil(math.log2(rows) / 2)  # up to 16, 64, 256, ... rows
            batches[size_class if pad else (rows, columns)].append(weight)
        self.weights = [weight for batch in batches.values() for weight in batch]
        self._weights_by_batch = list(batches.values())
        shapes = [_matrix_shape(weight) for weight in self.weights]
        self._rows, self._columns = zip(*shapes, strict=True)
        self._scales = [_update_scale(shape) for shape in shapes]
        self._dtype = dtype
        self.momentum = FlatBuffer(self.weights, weights[0].device)
        self._update = FlatBuffer(self.weights, weights[0].device)

    def step(self, rate: float | Tensor, beta: float, weight_decay: float, skip: Tensor) -> None:
        """Apply the weights' gradients, unless the boolean ``skip`` is set."""
        update = self._update.gather([weight.grad for weight in self.weights])  # type: ignore[misc]
        update.masked_fill_(skip, 0)
        taken = (~skip).float()
        self.momentum.flat.lerp_(update, taken * (1 - beta))
        update.lerp_(self.momentum.flat, beta)  # Nesterov's look-ahead
        self._orthogonalise_(update)
        step_size = taken * rate
        update.mul_(step_size)
        torch._foreach_mul_(self.weights, 1 - step_size * weight_decay)
        torch._foreach_sub_(self.weights, self._update.views)

    @functools.cached_property
    def _batches(self) -> list[_MatrixBatch]:
        """Made at the first step that does without the CPU's kernel."""
        return [_MatrixBatch(weights, self._dtype) for weights in self._weights_by_batch]

    def _orthogonalise_(self, update: Tensor) -> None:
        if fused.has_kernel(update):
            matrices = self._rows, self._columns, self._scales
            rounds = self._dtype == torch.bfloat16
            fused.orthogonalise_(update, *matrices, COEFFICIENTS, STEPS, rounds)
            return
        parts = update.split([batch.size for batch in self._batches])
        for batch, part in zip(self._batches, parts, strict=True):
            batch.orthogonalise_(part)
