"""Pages for training: their regions' vectors, computed once and kept, and their loader."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cluster.errors import Failure
from cluster.storage import Span, Storage, read, read_all
from stages.events import Log, Progress
from stages.hashing import content_of, digest
from stages.images.canvas import squeezed
from stages.models.files import to_safetensors
from stages.models.method import Regions, Samples
from stages.models.precision import compute_dtype
from stages.models.sentences import SentenceEncoder
from stages.models.udoc.regions import BOX, SURFACE, region_values
from stages.pretrain.loader import Canvas, Choice, Loader
from stages.pretrain.team import Team
from stages.shards.dataset import Dataset
from stages.shards.pages import layout_of

REVISION = 1
CACHED_FILES = 4096


class RegionTable:
    """A file for each part of a dataset's index: where each page's rows start, as int64, and then
    a float16 row for each region. A page's rows are read when they are needed."""

    def __init__(self, dataset: Dataset, encoder: SentenceEncoder, team: Team, log: Log) -> None:
        storage, dtype = dataset.storage, compute_dtype("auto", team.device)
        weights = content_of(to_safetensors(encoder.state_dict()))
        folder = f"sentences/{digest([REVISION, weights, str(dtype)])}"
        self._counts, self._width = dataset.subset.counts, BOX + SURFACE + encoder.width
        self._firsts = [0, *accumulate(self._counts)]
        paths = [
            f"{folder}/{digest([part.sha256, dataset.split])}" for part in dataset.output.files
        ]
        self._urls = list(map(storage.url, paths))
        self._starts = lru_cache(CACHED_FILES)(self._read_starts)
        present = storage.sizes(folder)
        own = list(enumerate(paths))[team.rank :: team.size]
        missing = [(number, path) for number, path in own if path not in present]
        for done, (number, path) in enumerate(missing):
            log(Progress(done, len(missing), "embedding the regions' text"))
            _write(dataset, number, encoder.to(team.device), storage, path)
        team.sum(torch.zeros(1))  # Waits for the other workers' files.

    def span(self, row: int) -> Span:
        number = bisect_right(self._firsts, row) - 1
        starts, place = self._starts(number), row - self._firsts[number]
        start, stop = (2 * self._width * starts[place : place + 2]).tolist()
        return Span(self._urls[number], starts.nbytes + start, stop - start)

    def values(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, "<f2").reshape(-1, self._width)

    def _read_starts(self, number: int) -> np.ndarray:
        return np.frombuffer(read(Span(self._urls[number], 0, 8 * self._counts[number] + 8)), "<i8")


def _write(
    dataset: Dataset, number: int, encoder: SentenceEncoder, storage: Storage, path: str
) -> None:
    pages = dataset.part(number, ["layout", "width", "height"]).to_pylist()
    if not all(page["layout"] for page in pages):
        raise Failure("This model reads pages, and these samples are not; name an ocr step.")
    rows = region_values(
        [(layout_of(p["layout"]), (p["width"], p["height"])) for p in pages], encoder
    )
    starts = np.cumsum([0, *map(len, rows)], dtype="<i8")
    storage.write(path, b"".join(own.tobytes() for own in (starts, *rows)))


class PageLoader(Loader):
    """Whole pages, squeezed into squares, with their regions. `targets` are by sample."""

    def __init__(
        self,
        sources: Sequence[tuple[Dataset, float]],
        *,
        tables: Sequence[RegionTable],
        targets: Sequence[tuple[Sequence[int], int]] = (),
        **options: Any,
    ) -> None:
        super().__init__(sources, **options)
        self._tables, self._targets = tables, targets

    @property
    def canvas_side(self) -> int:
        return self.image_size

    def to_canvas(self, data: bytes) -> Canvas:
        return squeezed(data, self.image_size)

    def regions(self, samples: Sequence[tuple[int, int]]) -> list[Regions]:
        files = read_all([self._tables[source].span(row) for source, row in samples])
        return [
            Regions(
                self._tables[source].values(data),
                *(self._targets[self._firsts[source] + row] if self._targets else ()),
            )
            for (source, row), data in zip(samples, files, strict=True)
        ]

    def divide(self, choice: Choice, pixels: Tensor, readable: Tensor) -> list[Samples]:
        regions, micro_batches, start = self.regions(choice.samples), [], 0
        for samples in super().divide(choice, pixels, readable):
            own = slice(start, start := start + len(samples.valid))
            micro_batches.append(samples._replace(valid=readable[own], regions=regions[own]))
        return micro_batches
