"""The columns that a corpus adds to the index while it works, and the ways to change a block."""

from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.pieces import Mask, Numbers, Routed

PLACE_BITS = 32
"""An id is a block's number, followed by a place in it."""


class Role(IntEnum):
    """Only inputs can be rejected. Among copies, the highest role comes first."""

    INPUT = 0
    FROZEN = 1
    HELD_OUT = 2


def with_columns(table: pa.Table, **columns: object) -> pa.Table:
    present = dict(zip(table.schema.names, table.columns, strict=True))
    return pa.table(present | columns)


def numbered(table: pa.Table, block: int) -> pa.Table:
    return with_columns(table, id=(block << PLACE_BITS) + np.arange(len(table)))


def places_of(table: pa.Table) -> Numbers:
    return np.asarray(table["id"]) & ((1 << PLACE_BITS) - 1)


def homeward(table: pa.Table) -> Routed:
    """Each row to the block that its id names."""
    return table, np.asarray(table["id"]) >> PLACE_BITS


def mask_of(places: Numbers, length: int) -> Mask:
    mask = np.zeros(length, bool)
    mask[places] = True
    return mask


def is_kept(block: pa.Table) -> Mask:
    return np.asarray(pc.equal(block["reason"], ""))


def is_open(block: pa.Table) -> Mask:
    """Whether a rule may still reject it."""
    return is_kept(block) & (np.asarray(block["role"]) == Role.INPUT)


def rejecting(block: pa.Table, failing: Mask, reason: str, detail: str = "") -> pa.Table:
    failing = failing & is_open(block)
    if not failing.any():
        return block
    return with_columns(
        block,
        reason=pc.if_else(failing, reason, block["reason"]),
        detail=pc.if_else(failing, detail, block["detail"]),
    )


def patched(block: pa.Table, changes: pa.Table, **sources: str) -> pa.Table:
    """Sets the named columns of the rows with the changes' ids, each from a column of theirs."""
    places = pc.index_in(block["id"], changes["id"])
    columns = {
        name: pc.coalesce(changes[source].take(places), block[name])
        for name, source in sources.items()
    }
    return with_columns(block, **columns)
