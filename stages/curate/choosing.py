"""Samples and splits by stable hashes, so that both change little as the data grows."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.copies.groups import elect
from stages.copies.ties import label_ties
from stages.corpus.corpus import Corpus
from stages.corpus.cutoff import Values, cutoff
from stages.corpus.rows import Role, is_open, patched, rejecting, with_columns
from stages.curate.duplicates import rejecting_protected
from stages.curate.rules import column_of
from stages.hashing import digest_of_text, fraction
from stages.shards.splits import split_of


def draws(block: pa.Table, purpose: str) -> Values:
    return np.array([fraction(key, purpose) for key in block["key"].to_pylist()])


def keep_sample(corpus: Corpus, amount: float, seed: int) -> None:
    def wanted(total: int) -> int:
        return int(amount) if amount > 1 else math.ceil(round(amount * total, 6))

    drawn = partial(draws, purpose=f"sample {seed}")
    least = cutoff(corpus, lambda block: drawn(block)[is_open(block)], wanted)
    corpus.update(lambda block: rejecting(block, drawn(block) < least, "sample"))


def assign_splits(corpus: Corpus, shares: Mapping[str, float], column: str | None) -> None:
    """Near-copies, a document's pages and equal cells all go where the best of them would."""
    corpus.announce("splitting")
    corpus.update(partial(_with_units, column))
    ties = label_ties(corpus, lambda block: [_telling_kin(block), block["unit"], _documents(block)])
    corpus.update(_following_leaders, elect(corpus, ties, ["unit"]))
    corpus.update(partial(_with_splits, shares, Role.FROZEN in corpus.roles.values()))


def _telling_kin(block: pa.Table) -> pa.ChunkedArray:
    """Blank pages are copies of each other, but must not tie their documents together."""
    is_blank = pc.and_(pc.greater(block["page"], 0), pc.equal(block["text"], ""))
    return pc.if_else(is_blank, "", block["kin"])


def _documents(block: pa.Table) -> pa.ChunkedArray:
    return pc.if_else(pc.greater(block["page"], 0), block["source"], "")


def _with_units(column: str | None, block: pa.Table) -> pa.Table:
    """What `ingest` and `ocr` hash too, so that a sample with no copy stays where they put it."""
    cells = column_of(block, column) if column else [None] * len(block)
    named = zip(cells, _documents(block).to_pylist(), block["key"].to_pylist(), strict=True)
    units = [
        str(cell) if cell not in (None, "") else digest_of_text(document) if document else key
        for cell, document, key in named
    ]
    return with_columns(block, unit=pa.array(units, pa.string()))


def _following_leaders(block: pa.Table, members: pa.Table) -> pa.Table:
    return rejecting_protected(patched(block, members, unit="leader_unit"), members)


def _with_splits(shares: Mapping[str, float], test_is_frozen: bool, block: pa.Table) -> pa.Table:
    if block["role"][0].as_py() == Role.FROZEN:
        return block
    sides = [split_of(unit, shares) for unit in block["unit"].to_pylist()]
    if test_is_frozen:  # Drawn again, so that all the others stay where they were.
        rest = {name: own / (1 - shares["test"]) for name, own in shares.items() if name != "test"}
        drawn = zip(sides, block["unit"].to_pylist(), strict=True)
        sides = [
            split_of(f"again {unit}", rest) if side == "test" else side for side, unit in drawn
        ]
    return with_columns(block, split=pa.array(sides))
