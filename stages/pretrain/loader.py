"""Training batches by step number, read straight from the tars through the index."""

import mmap
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from cluster.storage import read_all
from stages.errors import Rejected
from stages.images.canvas import canvas_side, to_canvas
from stages.models.method import Samples
from stages.pretrain.order import BatchOrder
from stages.pretrain.shares import micro_batches, source_counts
from stages.shards.dataset import Dataset
from stages.shards.random_access import RandomAccess

Canvas = NDArray[np.uint8]


class Loader:
    """`loader[step]` is one worker's part of that step's batch, as micro-batches.

    The samples and their augmentation depend on the seed and the step alone. Decoded images are
    kept if all of them fit in `cache_bytes`.
    """

    def __init__(
        self,
        sources: Sequence[tuple[Dataset, float]],
        *,
        batch_size: int,
        image_size: int,
        seed: int = 0,
        flip: bool = False,
        rank: int = 0,
        workers: int = 1,
        micro_batch_size: int | None = None,
        cache_bytes: int = 0,
    ) -> None:
        self.batch_size, self.image_size, self.seed, self.flip = batch_size, image_size, seed, flip
        self.rows = [len(dataset) for dataset, _ in sources]
        self.counts = source_counts(batch_size, [share for _, share in sources])
        self.order = BatchOrder(self.rows, self.counts, seed)
        limit = micro_batch_size or batch_size
        start, self._micro_batches = micro_batches(batch_size, rank, workers, limit)
        self.places = slice(start, start + sum(map(sum, self._micro_batches)))
        self._readers = [RandomAccess(dataset) for dataset, _ in sources]
        self._firsts = [0, *accumulate(self.rows)]
        self._cache = _Cache.within(cache_bytes, sum(self.rows), canvas_side(image_size))

    def __getitem__(self, step: int) -> list[Samples]:
        sources, rows = self.order.at(step, self.places)
        chosen = list(zip(sources.tolist(), rows.tolist(), strict=True))
        draws = np.random.default_rng([self.seed, step]).random((self.batch_size, 4))[self.places]
        size = self.image_size
        offsets = (draws[:, :2] * (canvas_side(size) - size + 1)).astype(int).tolist()

        images = np.zeros((len(chosen), size, size, 4), np.uint8)
        valid = np.zeros(len(chosen), bool)
        # As whole pixels, which NumPy crops and mirrors four times faster than single bytes.
        pixels = images.view(np.uint32)
        for place, canvas in self._canvases(chosen):
            top, left = offsets[place]
            view = canvas.view(np.uint32)[top : top + size, left : left + size]
            pixels[place] = view[:, ::-1] if self.flip and draws[place, 2] < 0.5 else view
            valid[place] = True
        captions = []
        for (source, row), draw in zip(chosen, draws[:, 3].tolist(), strict=True):
            choices = self._readers[source].captions(row)
            captions.append(choices[int(draw * len(choices))])
        valid &= list(map(bool, captions))

        samples, start = [], 0
        for groups in self._micro_batches:
            own = slice(start, start := start + sum(groups))
            rgb = torch.from_numpy(images[own])[..., :3]
            samples.append(Samples(rgb, captions[own], torch.from_numpy(valid[own]), groups))
        return samples

    def _canvases(self, chosen: Sequence[tuple[int, int]]) -> Iterator[tuple[int, Canvas]]:
        """Each readable sample's place and canvas."""
        unread = []
        for place, (source, row) in enumerate(chosen):
            number = self._firsts[source] + row
            if self._cache and self._cache.filled[number]:
                yield place, self._cache.canvases[number]
            else:
                unread.append((place, number, self._readers[source].image(row)))
        files = read_all([span for _, _, span in unread])
        for (place, number, _), data in zip(unread, files, strict=True):
            try:
                canvas = to_canvas(data, self.image_size)
            except Rejected:
                continue
            if self._cache:
                self._cache.canvases[number] = canvas
                self._cache.filled[number] = True
            yield place, canvas


class _Cache:
    """In anonymous shared memory: untouched pages cost nothing, and forked readers share it."""

    def __init__(self, samples: int, side: int) -> None:
        self.filled = np.frombuffer(mmap.mmap(-1, samples), bool)
        memory = mmap.mmap(-1, samples * side * side * 4)
        self.canvases = np.frombuffer(memory, np.uint8).reshape(samples, side, side, 4)

    @classmethod
    def within(cls, limit: int, samples: int, side: int) -> "_Cache | None":
        return cls(samples, side) if samples * side * side * 4 <= limit else None
