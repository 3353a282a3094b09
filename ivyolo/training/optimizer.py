"""The optimizer and the weights' running average, on flat buffers.

All of a network's parameters are views of one tensor, and its running statistics follow them. An
update is then a few passes over that tensor, and one flag on the device can call all of it off.
"""

import math
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor, nn

from ivyolo.model import IVYOLO
from ivyolo.training.config import Recipe

_BETA2 = 0.99
_LARGEST_NORM = 10.0
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_FIRST_LOSS_SCALE = 1024.0


def _kind(name: str, parameter: Tensor) -> tuple[int, ...]:
    """0 and the matrix's shape for hidden convolutions; 1 for other weights; 2 for the rest."""
    if parameter.dim() < 2:
        return (2,)
    hidden = name.endswith("conv.weight") and ".stem." not in name
    return (0, len(parameter), parameter[0].numel()) if hidden else (1,)


def _ordered(model: nn.Module) -> list[tuple[tuple[int, ...], Tensor]]:
    """Parameters by kind, then the floating-point buffers as kind 3."""
    parameters = [(_kind(name, p), p) for name, p in model.named_parameters()]
    statistics = [((3,), buffer) for buffer in model.buffers() if buffer.is_floating_point()]
    return [*sorted(parameters, key=lambda item: item[0]), *statistics]


def _views(flat: Tensor, tensors: list[Tensor]) -> Iterator[Tensor]:
    start = 0
    for tensor in tensors:
        yield flat.as_strided(tensor.shape, tensor.stride(), start)
        start += tensor.numel()


@torch.no_grad()
def flatten(model: nn.Module) -> Tensor:
    """Move the model's floating-point state into one tensor, keeping each part's memory format."""
    tensors = [tensor for _, tensor in _ordered(model)]
    flat = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    for tensor, view in zip(tensors, _views(flat, tensors), strict=True):
        tensor.data = view.copy_(tensor)
    return flat


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push each matrix's singular values towards 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimizer:
    """Updates ``model``, and keeps its running average in ``average``, a model of its shape."""

    def __init__(self, model: IVYOLO, average: IVYOLO, recipe: Recipe, dtype: torch.dtype) -> None:
        self._recipe, self._scales_loss = recipe, dtype == torch.float16
        self._matrix_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self._state, self._average = flatten(model), flatten(average)
        ordered = _ordered(model)
        self._parameters = [tensor for kind, tensor in ordered if kind[0] < 3]
        hidden, decayed, size = (sum(t.numel() for k, t in ordered if k[0] < n) for n in (1, 2, 3))
        self._weights, self.statistics = self._state[:size], self._state[size:]
        self._decayed = self._state[:decayed]
        self._gradient = torch.zeros_like(self._weights)
        self._gradients = list(_views(self._gradient, self._parameters))

        # Muon takes the hidden convolutions, in batches of one shape. Adam takes what follows.
        self._adam_start = hidden if recipe.optimizer == "muon" else 0
        kinds = (kind for kind, _ in ordered if kind[0] == 0 and self._adam_start)
        self._shapes = [(len(list(same)), *kind[1:]) for kind, same in groupby(kinds)]
        self._momentum = torch.zeros_like(self._weights)
        self._variance = torch.zeros_like(self._weights[self._adam_start :])
        self._good_statistics = self.statistics.clone()
        self._steps, self.failures = self._state.new_zeros(2).unbind()
        self.loss_scale = self._state.new_full((), _FIRST_LOSS_SCALE if self._scales_loss else 1)

    def state(self) -> dict[str, Tensor]:
        """All that changes as it trains, besides ``average``."""
        names = "state", "momentum", "variance", "steps"
        own = {name: getattr(self, f"_{name}") for name in names}
        return own | {"failures": self.failures, "loss_scale": self.loss_scale}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self._good_statistics.copy_(self.statistics)

    @torch.no_grad()
    def step(self, loss: Tensor, rate: float, beta1: float) -> Tensor:
        """Apply and clear the gradients, which are those of ``loss * loss_scale``.

        If the loss, a gradient or a running statistic is not finite, no weight or statistic changes
        and ``failures`` counts up. Returns whether the step was taken, on the device.
        """
        torch._foreach_copy_(self._gradients, [p.grad for p in self._parameters])  # type: ignore[misc]
        for parameter in self._parameters:
            parameter.grad = None
        norm = torch.linalg.vector_norm(self._gradient) / self.loss_scale
        good = (norm + loss.sum() + self.statistics.sum()).isfinite()
        gate = good.float()
        clipping = (_LARGEST_NORM / norm).clamp(max=1) / self.loss_scale
        gradient = self._gradient.mul_(clipping).masked_fill_(~good, 0)

        self._steps += gate
        self._momentum.lerp_(gradient, gate * (1 - beta1))
        update = self._direction(gradient, gate, beta1)
        self._decayed.mul_(1 - gate * (rate * self._recipe.weight_decay))
        self._weights.addcmul_(update, gate, value=-rate)

        torch.where(good, self.statistics, self._good_statistics, out=self._good_statistics)
        self.statistics.copy_(self._good_statistics)
        span = (self._steps * self._recipe.average_over).clamp(min=1)
        self._average.lerp_(self._state, gate / span)
        self.failures.add_(1).mul_(1 - gate)
        if self._scales_loss:
            self.loss_scale.mul_(torch.where(good, 2 ** (1 / 500), 0.5))
        return good

    def _direction(self, gradient: Tensor, gate: Tensor, beta1: float) -> Tensor:
        """Overwrites ``gradient`` with the direction of the step."""
        start, steps = self._adam_start, self._steps.clamp(min=1)
        self._variance.lerp_(gradient[start:].square(), gate * (1 - _BETA2))
        spread = (self._variance / (1 - _BETA2**steps)).sqrt_().add_(1e-8)
        torch.div(self._momentum[start:], spread.mul_(1 - beta1**steps), out=gradient[start:])

        nesterov = gradient[:start].lerp_(self._momentum[:start], beta1)  # Nesterov's
        sizes = [math.prod(shape) for shape in self._shapes]
        for part, shape in zip(nesterov.split(sizes) if sizes else (), self._shapes, strict=True):
            matrices = part.view(shape)
            # Scaled to the size of an Adam step, so that the two share a learning rate.
            matrices.copy_(orthogonalise(matrices.to(self._matrix_dtype)))
            matrices.mul_(0.2 * math.sqrt(max(shape[1:])))
        return gradient


def schedule(recipe: Recipe, step: int, steps_per_epoch: int, epochs: int) -> tuple[float, float]:
    """The learning rate and the momentum. Warm-up lasts at most a tenth of the run."""
    total = steps_per_epoch * epochs
    warmup = min(
        max(recipe.warmup_epochs * steps_per_epoch, 30 * bool(recipe.warmup_epochs)), total / 10
    )
    warmth = min(1.0, (step + 1) / max(warmup, 1))
    left = min(1.0, (1 - step / total) / max(1 - recipe.hold, 1e-9))
    return recipe.learning_rate * warmth * (0.01 + 0.99 * left), 0.8 + 0.1 * warmth
