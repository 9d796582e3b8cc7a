"""Datasets' rows in blocks, which the driver hands out and never holds once they are many."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from stages.corpus.pieces import Piece, Routed, Scratch, fetch
from stages.corpus.rows import Role, numbered, with_columns
from stages.events import Progress
from stages.shards.dataset import Dataset
from stages.shards.index import completed
from stages.stage import Context

BLOCK_BYTES = 8 << 20
"""Of compressed index: about 70,000 captioned images."""
MOST_BLOCKS_WITHOUT_RAY = 4

Shelves = dict[int, list[Piece]]
"""Tables in pieces, by the number of their block or partition."""
Result = TypeVar("Result")


class Corpus:
    """Its methods call a function once for each number that all the given shelves have, with that
    number's table from each."""

    def __init__(self, context: Context, datasets: Sequence[Dataset]) -> None:
        self.context = context
        self.blocks: Shelves = {}
        self.roles: dict[int, Role] = {}
        size = sum(file.size for dataset in datasets for file in dataset.output.files)
        self.partitions = max(1, math.ceil(size / BLOCK_BYTES))
        self.is_large = self.partitions > MOST_BLOCKS_WITHOUT_RAY
        self.scratch = Scratch(context.storage if self.is_large else None, context.path("scratch"))
        self._activity = ""

    @classmethod
    @contextmanager
    def sized_for(cls, context: Context, datasets: Sequence[Dataset]) -> Iterator[Self]:
        corpus = cls(context, datasets)
        try:
            yield corpus
        finally:
            context.storage.remove(corpus.scratch.folder)

    def announce(self, activity: str) -> None:
        self._activity = activity
        self.context.log(Progress(0, None, activity))

    def add(
        self,
        datasets: Sequence[Dataset],
        role: Role,
        prepare: Callable[[pa.Table], pa.Table] = lambda block: block,
        slow: bool = False,
    ) -> None:
        loads = [own for dataset in datasets for own in _in_blocks(dataset)]
        numbers = range(len(self.roles), len(self.roles) + len(loads))
        load = partial(_load, self.scratch, role, prepare)
        pieces = self.map(load, list(zip(numbers, loads, strict=True)), slow)
        self.blocks |= {number: [piece] for number, piece in zip(numbers, pieces, strict=True)}
        self.roles |= dict.fromkeys(numbers, role)

    def drop(self, role: Role) -> None:
        self.blocks = {n: own for n, own in self.blocks.items() if self.roles[n] != role}

    def map(
        self, function: Callable[[Any], Result], items: Sequence[Any], slow: bool = False
    ) -> list[Result]:
        """`slow` says that the work is worth starting Ray for, though the rows are few."""
        results = []
        for result in self.context.cluster.in_order(function, items, self.is_large or slow):
            results.append(result)
            self.context.log(Progress(len(results), len(items), self._activity))
        return results

    def each(
        self, function: Callable[..., Result], *shelves: Shelves, slow: bool = False
    ) -> dict[int, Result]:
        numbers = sorted(set.intersection(*map(set, shelves)))
        items = [[own[number] for own in shelves] for number in numbers]
        results = self.map(lambda tables: function(*map(fetch, tables)), items, slow)
        return dict(zip(numbers, results, strict=True))

    def scatter(
        self, route: Callable[..., Routed], *shelves: Shelves, slow: bool = False
    ) -> Shelves:
        scratch = self.scratch
        sent = self.each(lambda *tables: scratch.route(*route(*tables)), *shelves, slow=slow)
        return shelved(sent.values())

    def update(self, change: Callable[..., pa.Table], *beside: Shelves) -> None:
        """Replaces each block that the other shelves have something for."""
        scratch = self.scratch
        changed = self.each(lambda *tables: scratch.put(change(*tables)), self.blocks, *beside)
        self.blocks |= {number: [piece] for number, piece in changed.items()}


def shelved(routed: Iterable[Mapping[int, Piece]]) -> Shelves:
    shelves: Shelves = {}
    for pieces in routed:
        for number, piece in pieces.items():
            shelves.setdefault(number, []).append(piece)
    return shelves


def _in_blocks(dataset: Dataset) -> Iterator[Dataset]:
    sizes = [file.size for file in dataset.output.files]
    blocks = (np.cumsum(sizes) - sizes) // BLOCK_BYTES
    starts = np.unique(blocks, return_index=True)[1].tolist()
    sections = map(dataset.section, starts, [*starts[1:], len(sizes)])
    return filter(len, sections)


def _load(
    scratch: Scratch, role: Role, prepare: Callable[[pa.Table], pa.Table], item: tuple[int, Dataset]
) -> Piece:
    number, dataset = item
    table = pa.concat_tables(map(completed, dataset.parts())).combine_chunks()
    block = with_columns(numbered(table, number), role=np.full(len(table), role, np.int8))
    return scratch.put(prepare(block))
