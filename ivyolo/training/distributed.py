"""The processes of one run: this one alone, or those that ``torchrun`` started."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ivyolo._support.devices import choose_device


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among ``size`` processes, and its device."""

    rank: int
    size: int
    device: torch.device

    @property
    def is_rank_zero(self) -> bool:
        """Only rank 0 writes files and reports."""
        return self.rank == 0

    def wrap(self, model: nn.Module, find_unused_parameters: bool) -> nn.Module:
        """``model``, with its gradients averaged over the processes."""
        if self.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=find_unused_parameters
        )

    def average(self, tensor: Tensor) -> None:
        """Replace ``tensor`` by its mean over the processes."""
        if self.size > 1:
            distributed.all_reduce(tensor.div_(self.size))

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Wait until every process has come this far."""
        self.gather(None)


@contextlib.contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    """Use the caller's process group, or start one under ``torchrun`` and end it afterwards."""
    device = choose_device(device_name)
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            if "LOCAL_RANK" in os.environ and ":" not in str(device_name):
                device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            stack.enter_context(torch.cuda.device(device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(distributed.destroy_process_group)
        if distributed.is_available() and distributed.is_initialized():
            yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
        else:
            yield ProcessGroup(0, 1, device)
