"""One step of training, from planned batches to new weights."""

import contextlib
import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from ivyolo.imaging.images import Size
from ivyolo.model import IVYOLO
from ivyolo.training.augment import Plan, render
from ivyolo.training.config import Recipe
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.loss import detection_loss
from ivyolo.training.optimizer import Optimizer


class TrainStep:
    """Trains ``model``, whose running ``average`` is what gets validated and saved."""

    def __init__(
        self, model: IVYOLO, recipe: Recipe, dtype: torch.dtype, group: ProcessGroup
    ) -> None:
        self.model = model.to(group.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.optimizer = Optimizer(self.model, self.average, recipe, dtype)
        self._network = group.wrap(self.model)
        self._recipe, self._dtype, self._team = recipe, dtype, group

    def step(self, plans: Sequence[Plan], canvas: Size, rate: float, momentum: float) -> Tensor:
        """Learn from the plans together. Returns the losses, or NaN if the step was called off.

        Nothing here waits for the device.
        """
        total = torch.zeros(3, device=self._team.device)
        for plan in plans:
            batch = plan.to(self._team.device)
            defers = plan is not plans[-1] and self._team.size > 1
            with self._network.no_sync() if defers else contextlib.nullcontext():  # type: ignore[operator]
                losses = self.losses(render(batch, canvas), batch.boxes, batch.labels) / len(plans)
                (losses.sum() * self.optimizer.loss_scale).backward()
            total += losses.detach()
        # Every process then holds the same statistics, and comes to the same verdict.
        self._team.average(total)
        self._team.average(self.optimizer.statistics)
        return total.where(self.optimizer.step(total, rate, momentum), torch.nan)

    def losses(self, images: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        last = torch.channels_last
        visible, infrared = (x.to(self._dtype, memory_format=last) for x in images.split(3, dim=1))
        with torch.autocast(images.device.type, self._dtype, self._dtype != torch.float32):
            predictions = self._network(visible, infrared)
        strides = self.model.config.strides
        return detection_loss(predictions, boxes, labels, images.shape[2:], strides, self._recipe)
