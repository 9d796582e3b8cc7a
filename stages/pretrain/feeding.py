"""Keeps the trainer supplied with batches."""

import math
import mmap
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from stages.models.method import Samples
from stages.models.packing import map_tensors
from stages.pretrain.loader import Loader

Result = TypeVar("Result")
Collate = Callable[[Samples], Any]
STEPS_AHEAD = 2
MOST_READERS = 24
RING_BYTES, SPARE_SLOTS = 8 << 30, 2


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
    return _through_pinned_ring(loader, collate, start, device, min(MOST_READERS, cpus - 1))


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


def _through_pinned_ring(
    loader: Loader, collate: Collate, start: int, device: torch.device, readers: int
) -> Iterator[list[Any]]:
    """Forked readers decode straight into pinned memory, which a stream of its own copies from.

    DataLoader's usual way makes two more copies of every batch, in the training process.
    """
    shape = (loader.places.stop - loader.places.start, loader.image_size, loader.image_size, 4)
    readers = max(1, min(readers, RING_BYTES // math.prod(shape) - SPARE_SLOTS))
    memory = mmap.mmap(-1, (readers + SPARE_SLOTS) * math.prod(shape))
    ring = torch.frombuffer(memory, dtype=torch.uint8).view(-1, *shape)

    def batch_at(step: int) -> list[Any]:
        choice = loader.choose(step)
        pixels, readable = loader.pixels(choice, out=ring[step % len(ring)])
        return list(map(collate, loader.divide(choice, pixels.to("meta"), readable)))

    options: dict[str, Any] = {"prefetch_factor": 1, "multiprocessing_context": "fork"}
    batches = iter(
        DataLoader(
            _Steps(batch_at),
            None,
            sampler=count(start),
            num_workers=readers,
            collate_fn=list,
            **options,
        )
    )
    runtime, copying = torch.cuda.cudart(), torch.cuda.Stream(device)
    runtime.cudaHostRegister(
        ring.data_ptr(), ring.numel(), 0
    )  # After the fork, which skips pinned pages.
    try:
        for step, micro_batches in enumerate(batches, start):
            copying.synchronize()  # The previous slot is about to be handed to a reader again.
            yield _copied(micro_batches, ring[step % len(ring)], device, copying)
    finally:
        copying.synchronize()
        runtime.cudaHostUnregister(ring.data_ptr())


def _copied(
    micro_batches: list[Any], pixels: Tensor, device: torch.device, copying: torch.cuda.Stream
) -> list[Any]:
    """On the device, with the pixels in the places that their shapes have been keeping."""
    computing, taken = torch.cuda.current_stream(device), 0

    def moved(tensor: Tensor) -> Tensor:
        nonlocal taken
        if tensor.is_meta:
            tensor = pixels[taken : (taken := taken + len(tensor))]
        tensor = tensor.to(device, non_blocking=True)
        tensor.record_stream(computing)
        return tensor

    with torch.cuda.stream(copying):
        result = [map_tensors(moved, batch) for batch in micro_batches]
    computing.wait_stream(copying)
    return result
