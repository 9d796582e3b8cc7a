"""The work that a memo has not seen yet, in chunks for the cluster."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stages.corpus.corpus import Corpus
from stages.corpus.pieces import Piece, fetch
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
