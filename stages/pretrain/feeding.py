"""Keeps the trainer supplied with batches."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any, TypeVar

import torch

from stages.models.method import Samples
from stages.pretrain.loader import Loader
from stages.pretrain.pinned_ring import through_pinned_ring

Result = TypeVar("Result")
Collate = Callable[[Samples], Any]
STEPS_AHEAD = 2
MOST_READERS = 24


def feed(
    loader: Loader,
    collate: Collate,
    start: int,
    device: torch.device,
    cpus: int,
    gpu_decode: bool = False,
) -> Iterator[list[Any]]:
    """For a GPU, the spare cores read ahead. On a CPU, training needs them all."""

    def batch_at(step: int) -> list[Any]:
        return list(map(collate, loader[step]))

    def files_at(step: int) -> tuple[Any, list[bytes]]:
        choice = loader.choose(step)
        return choice, list(loader.files(choice.samples))

    if device.type == "cpu":
        return _in_a_thread(batch_at, start) if loader.disk_cache else map(batch_at, count(start))
    if gpu_decode:
        from stages.pretrain.gpu_decode import decode_on

        decoded = (decode_on(device, loader, *read) for read in _in_a_thread(files_at, start))
        return (list(map(collate, samples)) for samples in decoded)
    if cpus < 2 or loader.features is not None:
        return _in_a_thread(batch_at, start)
    return through_pinned_ring(loader, collate, start, device, min(MOST_READERS, cpus - 1))


def _in_a_thread(load: Callable[[int], Result], start: int) -> Iterator[Result]:
    """Hides the wait for remote storage."""
    with ThreadPoolExecutor(1) as thread:
        loading = (thread.submit(load, step) for step in count(start))
        ahead = deque(islice(loading, STEPS_AHEAD))
        for future in loading:
            ahead.append(future)
            yield ahead.popleft().result()
