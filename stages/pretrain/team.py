"""The workers that train together, and what passes between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cluster.worker import Worker
from stages.models.devices import device_of


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def agree(self, *values: float) -> list[float]:
        """Rank 0's values, so that decisions by the clock are the same everywhere."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        dist.broadcast(shared, 0)
        return shared.tolist()

    def gather(self, rows: Tensor, places: slice, batch_size: int) -> Tensor:
        """The whole batch's rows, given this worker's, which may be fewer than another's."""
        if self.size == 1:
            return rows
        whole = rows.new_zeros(batch_size, *rows.shape[1:])
        whole[places] = rows
        return _Sum.apply(whole)


class _Sum(torch.autograd.Function):
    """Every worker's loss depends on the sum, so the gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradient)


@contextmanager
def join_team(worker: Worker) -> Iterator[Team]:
    device = device_of(worker)
    if worker.count == 1:
        yield Team(device)
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, worker.rendezvous, world_size=worker.count, rank=worker.rank)
    try:
        yield Team(device, worker.rank, worker.count)
    finally:
        dist.destroy_process_group()
