"""The work that a memo has not seen yet, in chunks for the cluster."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cluster.worker import Worker
from stages.corpus.corpus import Corpus
from stages.corpus.pieces import Piece, fetch
from stages.events import Progress
from stages.shards.memo import Memo

LOCATION = ("sha256", "tar", "offset", "size")


class Chunk(NamedTuple):
    piece: Piece
    rows: int
    bytes: int
    """Of its images."""

    def table(self) -> pa.Table:
        return fetch([self.piece])


def unknown_chunks(
    corpus: Corpus, memo: Memo, wanted: Callable[[pa.Table], pa.Table], most_rows: int
) -> list[Chunk]:
    scratch = corpus.scratch

    def chunks_of(block: pa.Table) -> list[Chunk]:
        if not len(table := memo.unknown(wanted(block))):
            return []
        numbers = np.arange(len(table)) // most_rows
        rows, sizes = np.bincount(numbers), np.bincount(numbers, np.asarray(table["size"]))
        pieces = scratch.route(table, numbers).items()
        return [Chunk(piece, int(rows[number]), int(sizes[number])) for number, piece in pieces]

    return [chunk for own in corpus.each(chunks_of, corpus.blocks).values() for chunk in own]


def fill_on_devices(
    corpus: Corpus,
    memo: Memo,
    wanted: Callable[[pa.Table], pa.Table],
    most_rows: int,
    set_up: Callable[[Worker], Callable[[Chunk], int]],
    is_small: bool,
) -> int:
    """Gives workers with a model what the memo lacks. Returns how many rows that was."""
    chunks = unknown_chunks(corpus, memo, wanted, most_rows)
    new, done = sum(chunk.rows for chunk in chunks), 0
    for count in corpus.context.cluster.map_on_devices(set_up, chunks, is_small) if chunks else ():
        done += count
        corpus.context.log(Progress(done, new, f"{done:,} of {new:,} new samples"))
    return new
