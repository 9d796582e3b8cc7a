"""Merges all inputs into one order, in which no key comes twice."""

from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa

from stages.corpus.corpus import Corpus
from stages.corpus.cutoff import Values
from stages.corpus.pieces import Routed, codes_of
from stages.corpus.rows import Role, numbered, with_columns
from stages.curate.captions import without_texts
from stages.curate.choosing import draws
from stages.hashing import digest_of_text
from stages.shards.index import SCHEMA

PREFIX = 12


def put_in_order(corpus: Corpus, shuffle_seed: int | None) -> None:
    """By key, which is a hash and so cuts the rows into even ranges, or by a draw from the key."""
    corpus.announce("sorting")
    corpus.blocks = corpus.scatter(
        partial(_to_ranges, corpus.partitions, shuffle_seed), corpus.blocks
    )
    corpus.update(_sorted)


def _positions(block: pa.Table, shuffle_seed: int | None) -> Values:
    if shuffle_seed is not None:
        return draws(block, f"shuffle {shuffle_seed}")
    return np.array([int(key[:PREFIX], 16) for key in block["key"].to_pylist()]) / 16**PREFIX


def _to_ranges(partitions: int, shuffle_seed: int | None, block: pa.Table) -> Routed:
    positions = _positions(block, shuffle_seed)
    ranges = (positions * partitions).astype(np.int64)
    table = without_texts(block).select([*SCHEMA.names, "id", "role"])
    return with_columns(table, position=positions, range=ranges), ranges


def _sorted(block: pa.Table) -> pa.Table:
    order = [("position", "ascending"), ("role", "descending"), ("id", "ascending")]
    block = block.sort_by(order)
    codes = codes_of(block["key"])
    if len(repeats := np.flatnonzero(np.bincount(codes)[codes] > 1)):
        block = _with_distinct_keys(block, repeats.tolist())
    return numbered(block, block["range"][0].as_py())


def _with_distinct_keys(block: pa.Table, repeats: list[int]) -> pa.Table:
    """Two sources may each have a `1.jpg`. An input that is itself a frozen sample gives way."""
    keys, staying = block["key"].to_pylist(), np.ones(len(block), bool)
    rows = block.select(["key", "sha256", "role"]).take(repeats).to_pylist()
    frozen = {(row["key"], row["sha256"]) for row in rows if row["role"] == Role.FROZEN}
    seen = Counter[str]()
    for place, row in zip(repeats, rows, strict=True):
        if row["role"] == Role.INPUT and (row["key"], row["sha256"]) in frozen:
            staying[place] = False
            continue
        seen[row["key"]] += 1
        if seen[row["key"]] > 1:
            keys[place] = digest_of_text(f"{row['key']}#{seen[row['key']]}")
    return with_columns(block, key=pa.array(keys)).filter(staying)
