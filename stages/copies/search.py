"""Finds alike fingerprints by sorting, not by comparing every pair.

Cut into nine fields, two hashes that differ in six bits or fewer are equal in at least three. A
hash visits the partition of each field that can be the first of those three.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stages.copies.fingerprint import COARSE_BITS, Fingerprints, alike
from stages.corpus.pieces import Numbers

FIELDS = COARSE_BITS + 3
FIELD_BITS = 64 // FIELDS
LEADING = range(FIELDS - 2)
NEIGHBOURS = 256
"""The most that one hash is compared with in one sorting, which bounds the cost of a huge group."""

Hashes = NDArray[np.uint64]


def homes_of(hashes: Hashes, partitions: int) -> Numbers:
    """By leading field and hash."""
    return np.stack([(_field(hashes, first) * FIELDS + first) % partitions for first in LEADING])


def alike_groups(prints: Fingerprints, home: int, partitions: int) -> Numbers:
    """A label for each, the same for those that a chain of alike pairs joins."""
    distinct, own = np.unique(prints.view(f"V{prints.itemsize}"), return_inverse=True)
    prints = distinct.view(prints.dtype)
    hashes, labels = np.ascontiguousarray(prints["coarse"]), np.arange(len(prints))
    for first, homes in enumerate(homes_of(hashes, partitions)):
        rows = np.flatnonzero(homes == home)
        fields = [_field(hashes[rows], number) for number in range(first, FIELDS)]
        for second, third in combinations(fields[1:], 2):
            buckets = (fields[0] << FIELD_BITS | second) << FIELD_BITS | third
            pairs = [
                pair[:, labels[pair[0]] != labels[pair[1]]]
                for pair in _close_pairs(hashes, rows, buckets)
            ]
            these, those = np.hstack(pairs)
            if (found := alike(prints[these], prints[those])).any():
                labels = joined(labels[these[found]], labels[those[found]], len(labels))[labels]
    return labels[own]


def joined(these: Numbers, those: Numbers, count: int) -> Numbers:
    """The connected component of each of `count` nodes, given the ends of the edges."""
    edges = coo_array((np.ones(len(these), bool), (these, those)), (count, count))
    return connected_components(edges, directed=False)[1].astype(np.int64)


def _field(hashes: Hashes, number: int) -> Numbers:
    return (hashes >> number * FIELD_BITS & (1 << FIELD_BITS) - 1).astype(np.int64)


def _close_pairs(hashes: Hashes, rows: Numbers, buckets: Numbers) -> Iterator[Numbers]:
    packed = np.sort(buckets << 32 | rows)  # Several times faster than an argsort.
    buckets, rows = np.append(packed >> 32, -1), packed & 0xFFFFFFFF
    starts = np.flatnonzero(buckets[:-1] == buckets[1:])
    for gap in range(1, NEIGHBOURS + 1):
        pairs = np.stack([rows[starts], rows[starts + gap]])
        yield pairs[:, np.bitwise_count(hashes[pairs[0]] ^ hashes[pairs[1]]) <= COARSE_BITS]
        if not len(starts := starts[buckets[starts] == buckets[starts + gap + 1]]):
            return
