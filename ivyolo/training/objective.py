"""The network and its losses as one module: what a training step differentiates."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ivyolo.model import IVYOLO, Predictions
from ivyolo.training.config import Recipe
from ivyolo.training.loss import PARTS, detection_loss
from ivyolo.training.weight_casts import cast_convolutions


class ForwardPass(NamedTuple):
    """An augmented batch, and what the network made of it. An extra loss is given this."""

    model: IVYOLO
    visible: Tensor  # [B, 3, H, W] in 0..1
    infrared: Tensor  # [B, 1, H, W] in 0..1
    predictions: Predictions
    boxes: Tensor  # [B, M, 5] in pixels, padded with empty boxes
    labels: Tensor  # [B, M], and -1 for an ignore region


ExtraLoss = Callable[[ForwardPass], Tensor]


class Objective(nn.Module):
    """Gives the losses of a batch. An ``extra_loss`` that is a module is trained too."""

    def __init__(
        self, network: IVYOLO, recipe: Recipe, dtype: torch.dtype, extra_loss: ExtraLoss | None
    ) -> None:
        super().__init__()
        self.network = network
        self.extra_loss = extra_loss
        self.loss_names = PARTS if extra_loss is None else (*PARTS, "extra")
        self.casts_together = False  # whether to cast the weights in few launches, for a GPU
        self._recipe, self._dtype = recipe, dtype

    def forward(self, images: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """The losses of ``images`` ``[B, 4, H, W]``, in the order of ``loss_names``."""
        if images.is_cpu:  # there, casting and transposing in two copies is faster than in one
            images = images.to(self._dtype)
        visible = images[:, :3].to(self._dtype, memory_format=torch.channels_last)
        infrared = images[:, 3:].to(self._dtype, memory_format=torch.channels_last)
        mixed = self._dtype != torch.float32
        # Casts that autocast kept from one call to the next would go stale in a CUDA graph.
        autocast = torch.autocast(images.device.type, self._dtype, mixed, cache_enabled=False)
        with autocast:
            if mixed and self.casts_together:
                weights = cast_convolutions(self.network, self._dtype)
                predictions = torch.func.functional_call(self.network, weights, (visible, infrared))
            else:
                predictions = self.network(visible, infrared)
        strides = self.network.config.strides
        losses = detection_loss(predictions, boxes, labels, images.shape[2:], strides, self._recipe)
        if self.extra_loss is None:
            return losses
        forward_pass = ForwardPass(self.network, visible, infrared, predictions, boxes, labels)
        with autocast:
            extra = self.extra_loss(forward_pass)
        if not isinstance(extra, Tensor) or extra.numel() != 1:
            raise TypeError("extra_loss must return a tensor that holds one number")
        return torch.cat((losses, extra.float().reshape(1)))
