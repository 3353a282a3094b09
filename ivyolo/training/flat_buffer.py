"""Many small tensors as one large one, so that one kernel does the work of hundreds."""

from collections.abc import Sequence

import torch
from torch import Tensor


class FlatBuffer:
    """One tensor, ``flat``, cut into ``views`` with the shapes and strides of ``tensors``."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.flat = torch.zeros(sum(tensor.numel() for tensor in tensors), device=device)
        self.views: list[Tensor] = []
        start = 0
        for tensor in tensors:
            self.views.append(self.flat.as_strided(tensor.shape, tensor.stride(), start))
            start += tensor.numel()

    @torch.no_grad()
    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        """Copy ``tensors`` into the buffer, and return ``flat``."""
        if tensors:
            torch._foreach_copy_(self.views, list(tensors))
        return self.flat

    @torch.no_grad()
    def scatter(self, tensors: Sequence[Tensor]) -> None:
        """Copy the buffer into ``tensors``."""
        if tensors:
            torch._foreach_copy_(list(tensors), self.views)
