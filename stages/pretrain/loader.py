"""Training batches by step number, read straight from the tars through the index."""

import mmap
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cluster.storage import Span, read, read_all
from stages.errors import Rejected
from stages.images.canvas import canvas_side, to_canvas
from stages.models.method import Samples
from stages.pretrain.order import BatchOrder
from stages.pretrain.shares import micro_batches, source_counts
from stages.shards.dataset import Dataset
from stages.shards.disk_cache import DiskCache
from stages.shards.random_access import RandomAccess

Canvas = NDArray[np.uint8]
PREFETCH_STEPS, PREFETCH_EVERY = 64, 16


class Choice(NamedTuple):
    """One worker's samples in a step, and how each is to be seen."""

    samples: list[tuple[int, int]]
    """The source and the row."""
    captions: list[str]
    corners: list[list[int]]
    """The top and left of the crop in the canvas."""
    mirrored: list[bool]
    seeds: list[int]


class Loader:
    """`loader[step]` is one worker's part of that step's batch, as a list of micro-batches.

    The samples and their augmentation depend on the seed and the step alone. Decoded images are
    kept if all of them fit in `cache_bytes`. `features`, by view and sample, replace the pixels.
    """

    def __init__(
        self,
        sources: Sequence[tuple[Dataset, float]],
        *,
        batch_size: int,
        image_size: int,
        seed: int = 0,
        crop: bool = True,
        flip: bool = False,
        rank: int = 0,
        workers: int = 1,
        micro_batch_size: int | None = None,
        cache_bytes: int = 0,
        disk_cache: DiskCache | None = None,
        features: Tensor | None = None,
    ) -> None:
        self.batch_size, self.image_size, self.seed = batch_size, image_size, seed
        self.crop, self.flip, self.disk_cache = crop, flip, disk_cache
        self.rows = [len(dataset) for dataset, _ in sources]
        if not all(self.rows):
            raise ValueError("A source has no samples.")
        self.counts = source_counts(batch_size, [share for _, share in sources])
        self.order = BatchOrder(self.rows, self.counts, seed)
        limit = micro_batch_size or batch_size
        start, self._micro_batches = micro_batches(batch_size, rank, workers, limit)
        self.places = slice(start, start + sum(map(sum, self._micro_batches)))
        self._readers = [RandomAccess(dataset) for dataset, _ in sources]
        self._firsts = [0, *accumulate(self.rows)]
        self.features = features
        self._cache = _Cache.within(
            cache_bytes * (features is None), sum(self.rows), self.canvas_side
        )

    @property
    def canvas_side(self) -> int:
        return canvas_side(self.image_size)

    def to_canvas(self, data: bytes) -> Canvas:
        return to_canvas(data, self.image_size)

    def __getitem__(self, step: int) -> list[Samples]:
        choice = self.choose(step)
        if self.features is None:
            return self.divide(choice, *self.pixels(choice))
        numbers = [self._firsts[source] + row for source, row in choice.samples]
        views = torch.tensor(choice.mirrored) * self.features.shape[1] + torch.tensor(numbers)
        features = self.features.flatten(0, 1).index_select(0, views)
        return self.divide(choice, features, features[:, 0].any(1))

    def __iter__(self) -> Iterator[list[Samples]]:
        """From step 0, without end."""
        return map(self.__getitem__, count())

    def choose(self, step: int) -> Choice:
        if self.disk_cache and step % PREFETCH_EVERY == 0:
            self.disk_cache.want(
                span.url for span in self._spans(self._samples(step + PREFETCH_STEPS))
            )
        samples = self._samples(step)
        draws = np.random.default_rng([self.seed, step]).random((self.batch_size, 5))[self.places]
        slack = self.canvas_side - self.image_size
        corners = draws[:, :2] * (slack + 1) if self.crop else np.full((len(draws), 2), slack // 2)
        captions = []
        for (source, row), draw in zip(samples, draws[:, 3].tolist(), strict=True):
            choices = self._readers[source].captions(row)
            captions.append(choices[int(draw * len(choices))])
        mirrored, seeds = self.flip & (draws[:, 2] < 0.5), (draws[:, 4] * 2**32).astype(np.int64)
        return Choice(
            samples, captions, corners.astype(int).tolist(), mirrored.tolist(), seeds.tolist()
        )

    def files(self, samples: Sequence[tuple[int, int]]) -> Iterator[bytes]:
        spans = self._spans(samples)
        if self.disk_cache:
            self.disk_cache.want(span.url for span in spans)
        return read_all(spans, self.disk_cache.read if self.disk_cache else read)

    def pixels(self, choice: Choice, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The RGBX views, and which of them could be read."""
        size = self.image_size
        images = (
            np.empty((len(choice.samples), size, size, 4), np.uint8) if out is None else out.numpy()
        )
        valid = np.zeros(len(images), bool)
        # As whole pixels, which NumPy crops and mirrors several times faster than single bytes.
        views = images.view(np.uint32)[..., 0]
        for place, canvas in self._canvases(choice.samples):
            top, left = choice.corners[place]
            view = canvas.view(np.uint32)[top : top + size, left : left + size, 0]
            views[place] = view[:, ::-1] if choice.mirrored[place] else view
            valid[place] = True
        images[~valid] = 0
        return torch.from_numpy(images), torch.from_numpy(valid)

    def divide(self, choice: Choice, pixels: Tensor, readable: Tensor) -> list[Samples]:
        valid = readable & torch.tensor(list(map(bool, choice.captions)))
        samples, start, seeds = [], 0, torch.tensor(choice.seeds)
        for groups in self._micro_batches:
            own = slice(start, start := start + sum(groups))
            samples.append(
                Samples(pixels[own], choice.captions[own], valid[own], groups, seeds[own])
            )
        return samples

    def _samples(self, step: int) -> list[tuple[int, int]]:
        sources, rows = self.order.at(step, self.places)
        return list(zip(sources.tolist(), rows.tolist(), strict=True))

    def _spans(self, samples: Sequence[tuple[int, int]]) -> list[Span]:
        return [self._readers[source].image(row) for source, row in samples]

    def _canvases(self, samples: Sequence[tuple[int, int]]) -> Iterator[tuple[int, Canvas]]:
        """Each readable sample's place and canvas."""
        unread = []
        for place, (source, row) in enumerate(samples):
            number = self._firsts[source] + row
            if self._cache and self._cache.filled[number]:
                yield place, self._cache.canvases[number]
            else:
                unread.append((place, number))
        files = self.files([samples[place] for place, _ in unread])
        for (place, number), data in zip(unread, files, strict=True):
            try:
                canvas = self.to_canvas(data)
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
