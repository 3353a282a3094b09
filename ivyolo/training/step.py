"""One step of training, from raw batches to new weights."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ivyolo.errors import InputError
from ivyolo.imaging.images import Size
from ivyolo.model import IVYOLO
from ivyolo.training.config import Recipe
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.ema import EMA, running_statistics
from ivyolo.training.flat_buffer import FlatBuffer
from ivyolo.training.objective import ExtraLoss, Objective
from ivyolo.training.optimizer import MuonAdamW, parameter_groups
from ivyolo.training.render import RawBatch, render

_LARGEST_GRADIENT_NORM = 10.0
_SCALER_KEYS = {"loss_scale": "scale", "steps_at_loss_scale": "_growth_tracker"}


class TrainStep:
    """Trains ``model`` in place. The weights that are validated and saved are those of ``ema``.

    A step whose loss, gradient or running statistics are not finite is skipped: it changes nothing
    but the float16 loss scale and the count of ``failures`` in a row. That is decided on the
    device, and no part of a step waits for it.
    """

    def __init__(
        self,
        model: IVYOLO,
        recipe: Recipe,
        dtype: torch.dtype,
        group: ProcessGroup,
        extra_loss: ExtraLoss | None = None,
        pretrained: Iterable[Tensor] = (),
        runs_users_code: bool = False,
    ) -> None:
        device = group.device
        self.model, self.group, self.dtype = model, group, dtype
        self.objective = Objective(model, recipe, dtype, extra_loss)
        self.objective.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        _set_training_mode(self.objective)
        self._parameters = [p for p in self.objective.parameters() if p.requires_grad]
        if not self._parameters:
            raise InputError("every parameter is frozen, so there is nothing to train")
        # The user's code may leave parameters unused, or read them in float32.
        self.objective.casts_together = not (runs_users_code or self._parameters[0].is_cpu)
        self._parallel_objective = group.wrap(
            self.objective, find_unused_parameters=runs_users_code
        )

        self.optimizer = MuonAdamW(
            parameter_groups(self.objective, recipe, pretrained),
            matrix_dtype=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,
        )
        scales = [parameter_group["rate_scale"] for parameter_group in self.optimizer.param_groups]
        self._rate_scales = torch.tensor(scales, device=device)
        self._rates = torch.zeros_like(self._rate_scales)  # a CUDA graph reads them here
        self._scaler = torch.amp.GradScaler(
            device.type, init_scale=1024.0, growth_interval=500, enabled=dtype == torch.float16
        )
        self.ema = EMA(model, recipe.average_over, device)
        self.failures = torch.zeros((), device=device)

        self._statistics = list(running_statistics(self.objective).values())
        self._new_statistics = FlatBuffer(self._statistics, device)
        self._finite_statistics = FlatBuffer(self._statistics, device)
        self._finite_statistics.gather(self._statistics)

    def __call__(
        self, batches: Sequence[RawBatch], canvas: Size, rate: float, momentum: float
    ) -> Tensor:
        """Step on the mean gradient of ``batches``. Returns the losses, or NaN if skipped."""
        self.set_schedule(rate, momentum)
        return self.update([batch.to(self.group.device) for batch in batches], canvas)

    def set_schedule(self, rate: float, momentum: float) -> None:
        """Set the learning rate and the momentum of the steps that follow."""
        torch.mul(self._rate_scales, rate, out=self._rates)
        for parameter_group, own_rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            parameter_group["lr"] = own_rate
            parameter_group["betas"] = momentum, parameter_group["betas"][1]

    def update(self, batches: Sequence[RawBatch], canvas: Size) -> Tensor:
        """The part of a step that a CUDA graph can hold. ``batches`` are on the device."""
        losses = self._backward(batches, canvas)
        # Every process gets the same losses and statistics, and so all skip a step or none does.
        self.group.average(losses)
        self.group.average(self._new_statistics.gather(self._statistics))

        self._scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self._parameters, _LARGEST_GRADIENT_NORM, foreach=True)
        finite = (norm + losses.sum() + self._new_statistics.flat.sum()).isfinite()
        taken = finite.float()
        self.optimizer.found_inf = 1 - taken
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._scaler.update()

        kept = self._finite_statistics
        torch.where(finite, self._new_statistics.flat, kept.flat, out=kept.flat)
        kept.scatter(self._statistics)
        self.ema.update(taken)
        self.failures.add_(1).mul_(self.optimizer.found_inf)
        return losses.where(finite, torch.nan)

    def _backward(self, batches: Sequence[RawBatch], canvas: Size) -> Tensor:
        """Leave the batches' mean gradient in the parameters, and return their mean losses."""
        all_losses = []
        for index, batch in enumerate(batches):
            with contextlib.ExitStack() as stack:
                if self.group.size > 1 and index < len(batches) - 1:
                    stack.enter_context(self._parallel_objective.no_sync())  # type: ignore[operator]
                losses = self._parallel_objective(render(batch, canvas), batch.boxes, batch.labels)
                self._scaler.scale(losses.sum() / len(batches)).backward()
            all_losses.append(losses.detach())
        return torch.stack(all_losses).mean(0)

    def _named_tensors(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": value for name, value in self.objective.state_dict().items()}
        for name, parameter in self.objective.named_parameters():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer/{name}/{key}"] = value
        return tensors | {"steps": self.ema.steps, "failures": self.failures}

    def changing_tensors(self) -> dict[str, Tensor]:
        """Every tensor that a step changes in place, apart from the loss scale."""
        buffers = {"ema": self.ema.average.flat, "statistics": self._finite_statistics.flat}
        return self._named_tensors() | buffers

    def abandon(self) -> None:
        """Forget an ``update`` that raised half way."""
        self.optimizer.zero_grad()
        self._scaler.update(self._scaler.get_scale())

    @contextlib.contextmanager
    def undone(self) -> Iterator[dict[str, Tensor]]:
        """Undo the steps taken in this block. Yields ``changing_tensors`` as they were before."""
        tensors, scaler = self.changing_tensors(), self._scaler.state_dict()
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        try:
            yield before
        finally:
            self.abandon()
            self._scaler.load_state_dict(scaler)
            for name, tensor in tensors.items():
                tensor.copy_(before[name])

    def state(self) -> dict[str, Tensor]:
        """What a run needs in order to resume, besides the EMA's weights. These are not copies."""
        state = self._named_tensors()
        if scaler := self._scaler.state_dict():
            state |= {name: torch.tensor(scaler[key]) for name, key in _SCALER_KEYS.items()}
        return state

    def load_state(self, state: dict[str, Tensor], averaged: nn.Module) -> None:
        """Go on from an earlier ``state()``, and from the EMA's weights in ``averaged``."""
        self.ema.load(averaged)
        self.objective.load_state_dict(_under("weights/", state))
        self._finite_statistics.gather(self._statistics)
        self.ema.steps.copy_(state["steps"])
        self.failures.copy_(state["failures"])
        for name, parameter in self.objective.named_parameters():
            for key, value in _under(f"optimizer/{name}/", state).items():
                # Fused kernels need the state in the parameter's own memory format.
                like = parameter if value.shape == parameter.shape else value
                restored = torch.empty_like(like, device=parameter.device).copy_(value)
                self.optimizer.state[parameter][key] = restored
        if self._scaler.is_enabled() and "loss_scale" in state:
            saved = {key: state[name].item() for name, key in _SCALER_KEYS.items()}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)


def _set_training_mode(model: nn.Module) -> None:
    """A layer whose parameters are all frozen is evaluated, so its running statistics stay too."""
    model.train()
    for layer in model.modules():
        trainable = [parameter.requires_grad for parameter in layer.parameters()]
        if trainable and not any(trainable):
            layer.eval()


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
