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
    rank: int
    size: int
    device: torch.device

    @property
    def is_rank_zero(self) -> bool:
        """Only the leader writes files and reports."""
        return self.rank == 0

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)

    def average(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.all_reduce(tensor.div_(self.size))

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, for every process."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    device = choose_device(device_name)
    starts_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if device.type == "cuda":
        if "LOCAL_RANK" in os.environ and ":" not in device_name:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if starts_group:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        joined = distributed.is_available() and distributed.is_initialized()
        place = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)
        yield ProcessGroup(*place, device)
    finally:
        if starts_group:
            distributed.destroy_process_group()
