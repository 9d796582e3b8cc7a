"""Carries batches from reader processes to a GPU."""

import math
import mmap
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from stages.models.method import Samples
from stages.models.packing import map_tensors
from stages.pretrain.loader import Loader

RING_BYTES, SPARE_SLOTS = 8 << 30, 2


def through_pinned_ring(
    loader: Loader,
    collate: Callable[[Samples], Any],
    start: int,
    device: torch.device,
    readers: int,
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

    readings = DataLoader(
        _Steps(batch_at),
        batch_size=None,
        sampler=count(start),
        num_workers=readers,
        prefetch_factor=1,
        collate_fn=list,
        multiprocessing_context="fork",
    )
    batches = iter(readings)
    runtime, copying = torch.cuda.cudart(), torch.cuda.Stream(device)
    # Only now, since a fork leaves pinned pages behind.
    runtime.cudaHostRegister(ring.data_ptr(), ring.numel(), 0)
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


class _Steps(Dataset[list[Any]]):
    def __init__(self, batch_at: Callable[[int], list[Any]]) -> None:
        self._batch_at = batch_at

    def __getitem__(self, step: int) -> list[Any]:
        return self._batch_at(step)
