"""Keeps the trainer supplied with batches."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from stages.models.method import Samples
from stages.models.packing import map_tensors, to_device
from stages.pretrain.loader import Loader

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
    readers = DataLoader(
        _Steps(batch_at),
        batch_size=None,
        sampler=count(start),
        collate_fn=list,
        num_workers=min(MOST_READERS, cpus - 1),
        prefetch_factor=1 if cpus > 1 else None,
        pin_memory=True,
        multiprocessing_context="fork" if cpus > 1 else None,  # They share the decoded images.
    )
    return _copied_aside(iter(readers), device)


class _Steps(Dataset[list[Any]]):
    def __init__(self, batch_at: Callable[[int], list[Any]]) -> None:
        self._batch_at = batch_at

    def __getitem__(self, step: int) -> list[Any]:
        return self._batch_at(step)


def _in_a_thread(load: Callable[[int], Result], start: int) -> Iterator[Result]:
    """Hides the wait for remote storage."""
    with ThreadPoolExecutor(1) as thread:
        loading = (thread.submit(load, step) for step in count(start))
        ahead = deque(islice(loading, STEPS_AHEAD))
        for future in loading:
            ahead.append(future)
            yield ahead.popleft().result()


def _copied_aside(batches: Iterator[list[Any]], device: torch.device) -> Iterator[list[Any]]:
    """Copies on a stream of its own, while the device is still working on the last step."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def handed_over(tensor: Tensor) -> Tensor:
        tensor.record_stream(computing)
        return tensor

    for micro_batches in batches:
        with torch.cuda.stream(copying):
            moved = [to_device(batch, device) for batch in micro_batches]
        computing.wait_stream(copying)
        yield [map_tensors(handed_over, batch) for batch in moved]
