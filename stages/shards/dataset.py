"""Reads a dataset through its index."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cluster.errors import Failure
from cluster.storage import Span, Storage, read_all
from stages.output import Output, Subset
from stages.shards.index import Row, from_parquet, to_rows


@dataclass(frozen=True)
class Dataset:
    """The kept samples of a step's output, or of one split of it."""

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

    def section(self, start: int, stop: int) -> "Dataset":
        """Some of its parts, described in few enough bytes to send to a task."""
        subset = Subset(digest="", counts=self.subset.counts[start:stop])
        files, subsets = self.output.files[start:stop], {self.split or "": subset}
        return Dataset(self.storage, Output(digest="", files=files, subsets=subsets), self.split)

    def rows(self) -> Iterator[Row]:
        for part in self.parts():
            yield from to_rows(part)

    def first_rows(self, count: int) -> list[Row]:
        return list(islice((row for part in self.parts() for row in to_rows(part[:count])), count))

    def first_cells(self) -> list[dict[str, Any]]:
        """The kept columns of its first rows, which show what columns it has."""
        part = next(self.parts(["columns"]), None)
        return (
            [json.loads(own or "{}") for own in part["columns"][:1000].to_pylist()] if part else []
        )

    def all_rows(self, columns: Sequence[str] | None = None) -> Iterator[Row]:
        """A row for every input, whatever its split, rejected ones included."""
        for number in range(len(self.output.files)):
            yield from to_rows(self._read(number, columns))

    def images(self, rows: Sequence[Row]) -> Iterator[bytes]:
        return checked_images(self.storage, rows)

    @property
    def has_pages(self) -> bool:
        return any(pc.max(part["page"]).as_py() for part in islice(self.parts(["page"]), 1))

    def _read(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        return from_parquet(self.storage.read(self.output.files[number].path), columns)


def stored_images(storage: Storage, rows: Sequence[Row]) -> Iterator[bytes | None]:
    """None for one whose bytes are not those that were stored."""
    images = read_all([Span(storage.url(row.tar), row.offset, row.size) for row in rows])
    for row, image in zip(rows, images, strict=True):
        yield image if hashlib.sha256(image).hexdigest() == row.sha256 else None


def checked_images(storage: Storage, rows: Sequence[Row]) -> Iterator[bytes]:
    for row, image in zip(rows, stored_images(storage, rows), strict=True):
        if image is None:
            raise Failure(f"An image in {row.tar} is damaged; `verify --repair` rebuilds it.")
        yield image


def require_samples(name: str, *datasets: Dataset) -> None:
    if not any(map(len, datasets)):
        raise Failure(f"{name} has no samples; give that split a larger share.")
