"""Ties: pairs of ids that belong in one group. They all go to one task, which joins them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.corpus import Corpus, Shelves
from stages.corpus.pieces import Numbers, Routed, codes_of, partition_of
from stages.corpus.rows import is_kept

Labels = Callable[[pa.Table], Sequence[pa.ChunkedArray]]
"""Columns of text for a block. Rows that agree in any one of them are tied, unless it is empty."""


def ties_within(ids: Numbers, labels: Numbers) -> Routed:
    """Ties each row to the first with its label. A row that is alone costs nothing."""
    _, firsts, own = np.unique(labels, return_index=True, return_inverse=True)
    others = ids[firsts][own]
    tied = ids != others
    return pa.table({"this": ids[tied], "that": others[tied]}), np.zeros(tied.sum(), np.int64)


def label_ties(corpus: Corpus, labels: Labels) -> Shelves:
    sent = corpus.scatter(partial(_by_label, labels, corpus.partitions), corpus.blocks)
    return corpus.scatter(_ties, sent)


def _by_label(labels: Labels, partitions: int, block: pa.Table) -> Routed:
    kept = is_kept(block)
    table = pa.concat_tables(
        pa.table({"id": block["id"], "label": column, "kind": np.full(len(block), kind)}).filter(
            kept & np.asarray(pc.not_equal(column, ""))
        )
        for kind, column in enumerate(labels(block))
    )
    return table, partition_of(table["label"], partitions)


def _ties(table: pa.Table) -> Routed:
    labels = np.asarray(table["kind"]) * len(table) + codes_of(table["label"])
    return ties_within(np.asarray(table["id"]), labels)
