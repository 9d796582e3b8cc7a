"""Rejects copies: of held-out images, of a frozen test set, and of each other."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.copies.groups import copy_ties, elect
from stages.copies.ties import label_ties
from stages.corpus.corpus import Corpus
from stages.corpus.rows import Role, mask_of, patched, places_of, rejecting, with_columns

REASONS = {Role.HELD_OUT: "decontaminate", Role.FROZEN: "freeze_test"}


def group_near_copies(corpus: Corpus) -> None:
    """Adds `kin`, a label that near-copies share, and rejects those that a protected set has."""
    corpus.update(lambda block: with_columns(block, kin=pa.repeat("", len(block))))
    corpus.update(_with_kin, elect(corpus, copy_ties(corpus, near=True), ["sha256"]))
    corpus.drop(Role.HELD_OUT)


def drop_duplicates(corpus: Corpus, kind: str) -> None:
    if kind == "exact":
        ties = copy_ties(corpus, near=False)
    else:
        ties = label_ties(corpus, partial(_kin_labels, kind == "pairs"))
    corpus.update(_without_followers, elect(corpus, ties, ["sha256"]))


def rejecting_protected(block: pa.Table, members: pa.Table) -> pa.Table:
    for role, reason in REASONS.items():
        led = places_of(members)[np.asarray(members["leader_role"]) == role]
        block = rejecting(block, mask_of(led, len(block)), reason)
    return block


def _with_kin(block: pa.Table, members: pa.Table) -> pa.Table:
    members = with_columns(members, kin=members["leader_id"].cast(pa.string()))
    return rejecting_protected(patched(block, members, kin="kin", copy_of="leader_sha256"), members)


def _kin_labels(with_caption: bool, block: pa.Table) -> list[pa.ChunkedArray]:
    if not with_caption:
        return [block["kin"]]
    pairs = pc.binary_join_element_wise(block["kin"], pc.list_element(block["texts"], 0), " ")
    return [pc.if_else(pc.equal(block["kin"], ""), "", pairs)]


def _without_followers(block: pa.Table, members: pa.Table) -> pa.Table:
    followers = places_of(members)[np.asarray(pc.not_equal(members["id"], members["leader_id"]))]
    block = patched(block, members, copy_of="leader_sha256")
    return rejecting(block, mask_of(followers, len(block)), "dedup")
