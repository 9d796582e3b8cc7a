"""A dataset's samples by number, holding a bounded amount of its index."""

from bisect import bisect_right
from itertools import accumulate

import pyarrow as pa

from cluster.storage import Span
from stages.shards.dataset import Dataset

COLUMNS = ("text", "captions", "tar", "offset", "size")
CACHED_BYTES = 512 << 20


class RandomAccess:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._starts = [0, *accumulate(dataset.subset.counts)]
        self._parts: dict[int, dict[str, pa.Array]] = {}
        self._cached_bytes = 0

    def captions(self, row: int) -> list[str]:
        part, place = self._find(row)
        return part["captions"][place].as_py() or [part["text"][place].as_py()]

    def image(self, row: int) -> Span:
        part, place = self._find(row)
        tar, offset, size = (part[name][place].as_py() for name in ("tar", "offset", "size"))
        return Span(self.dataset.storage.url(tar), offset, size)

    def _find(self, row: int) -> tuple[dict[str, pa.Array], int]:
        number = bisect_right(self._starts, row) - 1
        # Taken out and put back, so that the dictionary stays in order of last use.
        self._parts[number] = part = self._parts.pop(number, None) or self._load(number)
        return part, row - self._starts[number]

    def _load(self, number: int) -> dict[str, pa.Array]:
        table = self.dataset.part(number, COLUMNS)
        self._cached_bytes += _size(part := {n: table[n].combine_chunks() for n in COLUMNS})
        while self._cached_bytes > CACHED_BYTES and self._parts:
            self._cached_bytes -= _size(self._parts.pop(next(iter(self._parts))))
        return part


def _size(part: dict[str, pa.Array]) -> int:
    return sum(column.nbytes for column in part.values())
