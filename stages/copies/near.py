"""Ties together a corpus's near-copies. Each image is read for that once, ever."""

import zlib
from functools import partial

import numpy as np
import pyarrow as pa

from cluster.storage import Storage
from stages.copies.fingerprint import FINGERPRINT, REVISION, fingerprints
from stages.copies.search import alike_groups, homes_of
from stages.copies.ties import ties_within
from stages.corpus.corpus import Corpus, Shelves
from stages.corpus.pieces import Routed
from stages.corpus.rows import is_kept
from stages.corpus.unknown import LOCATION, unknown_chunks
from stages.shards.dataset import checked_images
from stages.shards.index import to_rows
from stages.shards.memo import Memo

STORED = pa.binary(FINGERPRINT.itemsize)
IMAGES_PER_TASK = 2000
MOST_BYTES_WITHOUT_RAY = 100 << 20


def fingerprint_memo(storage: Storage) -> Memo:
    return Memo(storage, f"fingerprints-{REVISION}", STORED)


def near_ties(corpus: Corpus) -> Shelves:
    memo = fingerprint_memo(corpus.context.storage)
    chunks = unknown_chunks(corpus, memo, _kept_images, IMAGES_PER_TASK)
    corpus.announce("fingerprinting new images")
    slow = sum(chunk.bytes for chunk in chunks) > MOST_BYTES_WITHOUT_RAY
    corpus.map(lambda chunk: _fingerprint(memo, chunk.table()), chunks, slow)
    corpus.announce("looking for near-copies")
    visitors = corpus.scatter(partial(_to_homes, memo, corpus.partitions), corpus.blocks)
    return corpus.scatter(partial(_ties, corpus.partitions), visitors)


def _kept_images(block: pa.Table) -> pa.Table:
    return block.select(LOCATION).filter(is_kept(block))


def _fingerprint(memo: Memo, table: pa.Table) -> None:
    memo.add(table, to_arrow(fingerprints(checked_images(memo.storage, to_rows(table)))))


def _to_homes(memo: Memo, partitions: int, block: pa.Table) -> Routed:
    kept = block.select(["id", "page", "text", *LOCATION]).filter(is_kept(block))
    prints = _from_arrow(memo.look_up(kept)).copy()
    detailed = prints["coarse"] != 0
    # Small pictures of two filled-in copies of one form look the same.
    pages = np.flatnonzero(np.asarray(kept["page"]))
    prints["text"][pages] = [
        zlib.crc32(text.encode()) for text in kept["text"].take(pages).to_pylist()
    ]
    visits = np.sort(homes_of(prints["coarse"], partitions), 0)
    wanted = (np.diff(visits, axis=0, prepend=-1) != 0) & detailed
    rows, homes = np.nonzero(wanted)[1], visits[wanted]
    sent = {"id": kept["id"].take(rows), "print": to_arrow(prints[rows]), "home": homes}
    return pa.table(sent), homes


def _ties(partitions: int, visitors: pa.Table) -> Routed:
    prints = _from_arrow(visitors["print"].combine_chunks())
    labels = alike_groups(prints, visitors["home"][0].as_py(), partitions)
    return ties_within(np.asarray(visitors["id"]), labels)


def to_arrow(prints: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(STORED, len(prints), [None, pa.py_buffer(prints.tobytes())])


def _from_arrow(prints: pa.Array) -> np.ndarray:
    data = prints.buffers()[1] or b""
    return np.frombuffer(data, FINGERPRINT, len(prints), prints.offset * FINGERPRINT.itemsize)
