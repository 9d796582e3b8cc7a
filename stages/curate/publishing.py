"""Writes a corpus as a dataset: its index, and on request new tars with the same image bytes."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster.storage import Storage, Stored
from stages.corpus.corpus import Corpus, shelved
from stages.corpus.pieces import Piece, Routed
from stages.corpus.rows import PLACE_BITS, homeward, is_kept, patched, with_columns
from stages.hashing import digest
from stages.output import read_records
from stages.shards.dataset import checked_images
from stages.shards.index import completed, from_parquet, to_rows
from stages.shards.pool import Pool, Receipt
from stages.shards.summary import Part, row_hashes
from stages.shards.writer import PAGES_PER_PART, ROWS_PER_PART, write_part

MOST_BYTES_WITHOUT_RAY = 1 << 30


def write_index(corpus: Corpus, folder: str) -> list[Part]:
    corpus.announce("writing the index")
    written = corpus.each(partial(_write_block, corpus.context.storage, folder), corpus.blocks)
    return [part for parts in written.values() for part in parts]


def _write_block(storage: Storage, folder: str, block: pa.Table) -> list[Part]:
    most = PAGES_PER_PART if pc.max(block["page"]).as_py() else ROWS_PER_PART
    size = math.ceil(len(block) / math.ceil(len(block) / most))
    stem, index = f"{folder}/index-{_number_of(block):05}", completed(block)
    return [
        write_part(storage, f"{stem}-{number:03}.parquet", index[start : start + size])
        for number, start in enumerate(range(0, len(block), size))
    ]


def copy_to_shards(corpus: Corpus, pool: Pool, size: int) -> dict[Stored, bool]:
    """Each split fills tars of its own, in order. Returns them, each with whether it is new."""
    corpus.announce("copying images to new shards")
    counted = corpus.each(_count_by_split, corpus.blocks)
    totals = sum((counts for counts, _ in counted.values()), Counter[str]())
    # As if each split were padded to whole shards, so that a row's place gives its shard.
    padded = [math.ceil(total / size) * size for total in totals.values()]
    places = Counter(dict(zip(totals, np.cumsum([0, *padded]).tolist(), strict=False)))
    starts = {}
    for number, (counts, _) in counted.items():
        starts[number] = dict(places)
        places.update(counts)

    shards = corpus.scatter(partial(_to_shards, starts, size), corpus.blocks)
    slow = sum(stored for _, stored in counted.values()) > MOST_BYTES_WITHOUT_RAY
    write = partial(_write_shard, pool, corpus.context.redo.tars)
    scratch = corpus.scratch

    def copy(rows: pa.Table) -> tuple[Stored, bool, dict[int, Piece]]:
        receipt, is_new = write(rows)
        return receipt.tar, is_new, scratch.route(*_moved(rows, receipt, pool.storage))

    copied = corpus.each(copy, shards, slow=slow).values()
    moves = shelved(pieces for _, _, pieces in copied)
    corpus.update(partial(patched, tar="tar", offset="offset"), moves)
    return {tar: is_new for tar, is_new, _ in copied}


def _number_of(block: pa.Table) -> int:
    return block["id"][0].as_py() >> PLACE_BITS


def _count_by_split(block: pa.Table) -> tuple[Counter[str], int]:
    """Also the bytes of the images."""
    kept = block.select(["split", "size"]).filter(is_kept(block))
    return Counter(kept["split"].to_pylist()), pc.sum(kept["size"]).as_py() or 0


def _to_shards(starts: Mapping[int, Mapping[str, int]], size: int, block: pa.Table) -> Routed:
    kept = block.filter(is_kept(block))
    places = np.zeros(len(kept), np.int64)
    for split, start in starts[_number_of(block)].items():
        own = np.asarray(pc.equal(kept["split"], split))
        places[own] = start + np.arange(own.sum())
    return kept, places // size


def _write_shard(pool: Pool, redone: frozenset[str], table: pa.Table) -> tuple[Receipt, bool]:
    name = digest([row_hashes(table), table["split"][0].as_py()])[:16]
    for path, receipt in read_records(pool.storage, Receipt, [pool.receipt_path(name)]).items():
        if receipt.tar.path not in redone and not pool.storage.damaged(receipt.files):
            return receipt, False
        pool.discard(path, receipt)
    rows = to_rows(table)
    return pool.write_shard(name, zip(rows, checked_images(pool.storage, rows), strict=True)), True


def _moved(rows: pa.Table, receipt: Receipt, storage: Storage) -> Routed:
    places = from_parquet(storage.read(receipt.index.path), ["tar", "offset"])
    return homeward(with_columns(places, id=rows["id"]))
