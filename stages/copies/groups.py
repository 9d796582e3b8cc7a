"""Joins tied rows into groups, and elects the best of each."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.copies.ties import label_ties
from stages.corpus.corpus import Corpus, Shelves
from stages.corpus.pieces import Routed
from stages.corpus.rows import homeward, places_of, with_columns

BEST_FIRST = [
    ("group", "ascending"),
    ("role", "descending"),
    ("area", "descending"),
    ("size", "descending"),
    ("key", "ascending"),
    ("id", "ascending"),
]


def copy_ties(corpus: Corpus, near: bool) -> Shelves:
    exact = label_ties(corpus, lambda block: [block["sha256"], block["original_sha256"]])
    if not near:
        return exact
    from stages.copies.near import near_ties

    ties = [*exact.get(0, []), *near_ties(corpus).get(0, [])]
    return {0: ties} if ties else {}


def elect(corpus: Corpus, ties: Shelves, told: Sequence[str] = ()) -> Shelves:
    """By block, a row for each member of a group: its `id` and `role`, and its leader's, with the
    leader's `told` columns, as `leader_id` and so on."""
    members = corpus.scatter(_components, ties)
    groups = corpus.scatter(partial(_by_group, told, corpus.partitions), corpus.blocks, members)
    return corpus.scatter(partial(_with_leaders, told), groups)


def _components(ties: pa.Table) -> Routed:
    from stages.copies.search import joined

    ids, ends = np.unique(np.concatenate([ties["this"], ties["that"]]), return_inverse=True)
    these, those = np.split(ends, 2)
    return homeward(pa.table({"id": ids, "group": joined(these, those, len(ids))}))


def _by_group(told: Sequence[str], partitions: int, block: pa.Table, members: pa.Table) -> Routed:
    area = pc.multiply(block["original_width"], block["original_height"])
    table = with_columns(block.select(["id", "role", "size", "key", *told]), area=area)
    table = with_columns(table.take(places_of(members)), group=members["group"])
    return table, np.asarray(table["group"]) % partitions


def _with_leaders(told: Sequence[str], members: pa.Table) -> Routed:
    members = members.sort_by(BEST_FIRST)
    groups = np.asarray(members["group"])
    leaders = members.take(np.searchsorted(groups, groups))
    columns = {f"leader_{name}": leaders[name] for name in ("id", "role", *told)}
    return homeward(with_columns(members.select(["id", "role"]), **columns))
