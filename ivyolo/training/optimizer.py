"""The optimizer and its parameter groups."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ivyolo.training.config import Recipe
from ivyolo.training.muon import MuonWeights
from ivyolo.training.schedule import MOMENTUM

_MOST_PIXEL_CHANNELS = 4  # a layer with no more inputs than this is taken to read the images


class MuonAdamW(torch.optim.Optimizer):
    """Muon for parameter groups with ``"muon": True``, and torch's fused AdamW for the rest.

    ``betas[0]`` is Muon's momentum too, and Muon orthogonalises in ``matrix_dtype``. ``lr`` may be
    a tensor on the device. A step never waits for a CUDA device. It is skipped where the attribute
    ``found_inf`` is 1, which is how torch's fused optimizers skip one.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (MOMENTUM, 0.99),
        weight_decay: float = 0.0,
        matrix_dtype: torch.dtype = torch.float32,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "muon": False}
        super().__init__(params, defaults | {"matrix_dtype": matrix_dtype})
        self._muon_weights: dict[int, MuonWeights] = {}  # by the index of the group

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._muon_weights = {}  # load_state_dict has replaced the momentum that they held

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if self.found_inf is not None and self.found_inf.is_mps and self.found_inf:
            return loss  # Apple's fused AdamW cannot skip a step by itself
        for index, group in enumerate(self.param_groups):
            parameters = [p for p in group["params"] if p.grad is not None]
            if parameters and group["muon"]:
                self._muon_step(index, parameters)
            elif parameters:
                self._adamw_step(group, parameters)
        return loss

    def _muon_step(self, index: int, parameters: list[Tensor]) -> None:
        group = self.param_groups[index]
        muon = self._muon_weights.get(index)
        if muon is None or set(muon.weights) != set(parameters):
            muon = MuonWeights(parameters, group["matrix_dtype"], pad=not parameters[0].is_cpu)
            for weight, momentum in zip(muon.weights, muon.momentum.views, strict=True):
                if "momentum_buffer" in self.state[weight]:
                    momentum.copy_(self.state[weight]["momentum_buffer"])
                self.state[weight]["momentum_buffer"] = momentum
            self._muon_weights[index] = muon
        skip = parameters[0].new_zeros(()) if self.found_inf is None else self.found_inf
        muon.step(group["lr"], group["betas"][0], group["weight_decay"], skip.bool())

    def _adamw_step(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            grads=[parameter.grad for parameter in parameters],  # type: ignore[misc]
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def parameter_groups(
    model: nn.Module, recipe: Recipe, pretrained: Iterable[Tensor] = ()
) -> list[dict[str, Any]]:
    """The named parameters that are not frozen, in groups for :class:`MuonAdamW`.

    Muon takes the hidden layers' weights. Biases and norms' gains have no weight decay. A group's
    ``rate_scale`` is its share of the learning rate, which is lower for ``pretrained`` parameters.
    """
    hidden = {layer.weight for layer in model.modules() if _is_hidden_layer(layer)}
    pretrained = set(pretrained)
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            muon = recipe.optimizer == "muon" and parameter in hidden
            weight_decay = recipe.weight_decay if parameter.dim() > 1 else 0.0
            rate_scale = recipe.pretrained_rate if parameter in pretrained else 1.0
            groups[muon, weight_decay, rate_scale].append((name, parameter))
    return [
        {"params": named, "muon": muon, "weight_decay": weight_decay, "rate_scale": rate_scale}
        for (muon, weight_decay, rate_scale), named in groups.items()
    ]


def _is_hidden_layer(layer: nn.Module) -> bool:
    """Whether it is a full matrix that neither reads the images nor gives the outputs.

    The output layers are known by their bias: a hidden layer leaves that to its batch norm.
    """
    if not isinstance(layer, nn.Conv2d | nn.Linear) or getattr(layer, "groups", 1) > 1:
        return False
    return layer.bias is None and layer.weight.shape[1] > _MOST_PIXEL_CHANNELS
