"""Reads a dataset through its index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from cluster.storage import Span, Storage, read_all
from stages.output import Output, Subset
from stages.shards.index import Row, from_parquet, to_rows


@dataclass(frozen=True)
class Dataset:
    """The kept samples of a step's output, or of one split of it, in key order."""

    storage: Storage
    output: Output
    split: str | None = None

    @property
    def subset(self) -> Subset:
        return self.output.subsets[self.split or ""]

    def __len__(self) -> int:
        return sum(self.subset.counts)

    def part(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        """The samples in one part of the index."""
        table = self._read(number, columns and list(dict.fromkeys([*columns, "reason", "split"])))
        wanted = pc.equal(table["reason"], "")
        if self.split:
            wanted = pc.and_(wanted, pc.equal(table["split"], self.split))
        return table.filter(wanted)

    def parts(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for number, count in enumerate(self.subset.counts):
            if count:
                yield self.part(number, columns)

    def rows(self) -> Iterator[Row]:
        for part in self.parts():
            yield from to_rows(part)

    def all_rows(self) -> Iterator[Row]:
        """A row for every input, whatever its split, rejected ones included."""
        for number in range(len(self.output.files)):
            yield from to_rows(self._read(number))

    def images(self, rows: Sequence[Row]) -> Iterator[bytes]:
        return read_all([Span(self.storage.url(row.tar), row.offset, row.size) for row in rows])

    def _read(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        return from_parquet(self.storage.read(self.output.files[number].path), columns)
