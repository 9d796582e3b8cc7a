"""Keeps the trainer supplied with batches."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from stages.models.method import Samples
from stages.pretrain.loader import Loader


class _Steps(Dataset[list[Any]]):
    def __init__(self, loader: Loader, collate: Callable[[Samples], Any]) -> None:
        self.loader, self.collate = loader, collate

    def __getitem__(self, step: int) -> list[Any]:
        return [self.collate(samples) for samples in self.loader[step]]


def feed(
    loader: Loader, collate: Callable[[Samples], Any], start: int, device: torch.device, cpus: int
) -> Iterator[list[Any]]:
    """For a GPU, the spare cores read ahead. On a CPU, training needs them all."""
    steps = _Steps(loader, collate)
    if device.type == "cpu" or cpus < 2:
        return map(steps.__getitem__, count(start))
    ahead = DataLoader(
        steps,
        batch_size=None,
        sampler=count(start),
        collate_fn=list,
        num_workers=cpus - 1,
        pin_memory=True,
        multiprocessing_context="fork",  # So that the readers share the decoded images.
    )
    return iter(ahead)
