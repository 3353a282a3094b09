"""The exponential moving average (EMA) of a network's weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from ivyolo.training.flat_buffer import FlatBuffer

Network = TypeVar("Network", bound=nn.Module)


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The running means and variances of the model's norms, by name."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name.rpartition(".")[2] in ("running_mean", "running_var")
    }


class EMA(Generic[Network]):
    """Averages the parameters and running statistics of ``model``.

    Its window grows with the run: it is the share ``window`` of the steps so far. torch's
    ``AveragedModel`` takes its decay from the host, so it could not be part of a CUDA graph.
    """

    def __init__(self, model: Network, window: float, device: torch.device) -> None:
        self._model, self._window = model, window
        self._copy = copy.deepcopy(model).eval().requires_grad_(False)
        averaged = dict(model.named_parameters()) | running_statistics(model)
        self._names, self._tensors = list(averaged), list(averaged.values())
        self._current = FlatBuffer(self._tensors, device)
        self.average = FlatBuffer(self._tensors, device)
        self.average.gather(self._tensors)
        self.steps = torch.zeros((), device=device)

    def update(self, taken: Tensor) -> None:
        """Move towards the model's weights if ``taken`` is 1, and stay if it is 0."""
        self.steps += taken
        steps_in_window = (self.steps * self._window).clamp(min=1)
        self.average.flat.lerp_(self._current.gather(self._tensors), taken / steps_in_window)

    def network(self) -> Network:
        """The averaged network, in evaluation mode. Each call refills the same one."""
        averages = dict(zip(self._names, self.average.views, strict=True))
        current = dict(self._model.named_buffers()) | averages
        for name, tensor in (*self._copy.named_parameters(), *self._copy.named_buffers()):
            tensor.copy_(current[name])
        return self._copy

    def load(self, network: nn.Module) -> None:
        """Go on from the averages that ``network`` holds."""
        state = network.state_dict()
        self.average.gather([state[name] for name in self._names])
