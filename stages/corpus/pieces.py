"""Tables on their way from one task to another."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cluster.storage import Span, Storage, is_local, read_all, unique_name

Piece: TypeAlias = pa.Table | Span
Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Routed = tuple[pa.Table, Numbers]
"""A table, with the destination of each row."""


@dataclass(frozen=True)
class Scratch:
    """Without storage, tables stay in memory."""

    storage: Storage | None
    folder: str

    def put(self, table: pa.Table) -> Piece:
        return self._put_all([table])[0]

    def route(self, table: pa.Table, destinations: Numbers) -> dict[int, Piece]:
        order = np.argsort(destinations, kind="stable")
        numbers, starts = np.unique(destinations[order], return_index=True)
        whole = len(numbers) == 1
        tables = [table] if whole else map(table.take, np.split(order, starts[1:]))
        return dict(zip(numbers.tolist(), self._put_all(list(tables)), strict=False))

    def _put_all(self, tables: list[pa.Table]) -> list[Piece]:
        """In one file, of which each reader takes its own span."""
        if not self.storage:
            return tables
        path, spans = f"{self.folder}/{unique_name()}.arrow", []
        options = pa.ipc.IpcWriteOptions(
            compression=None if is_local(self.storage.root) else "zstd"
        )
        with self.storage.writing(path, checksum=False) as draft:
            for table in tables:
                start = draft.file.tell()
                with pa.ipc.new_stream(draft.file, table.schema, options=options) as writer:
                    writer.write_table(table)
                spans.append(Span(self.storage.url(path), start, draft.file.tell() - start))
        return spans


def fetch(pieces: Sequence[Piece]) -> pa.Table:
    if isinstance(pieces[0], Span):
        pieces = [pa.ipc.open_stream(data).read_all() for data in read_all(pieces)]
    return pa.concat_tables(pieces).combine_chunks()


def partition_of(texts: pa.Array, partitions: int) -> Numbers:
    if partitions == 1:
        return np.zeros(len(texts), np.int64)
    hashes = map(zlib.crc32, texts.cast(pa.binary()).to_pylist())
    return np.fromiter(hashes, np.int64, len(texts)) % partitions


def codes_of(column: pa.ChunkedArray) -> Numbers:
    """Equal for equal values, and counted from 0 in the order in which they first come."""
    return np.asarray(column.combine_chunks().dictionary_encode().indices, np.int64)
