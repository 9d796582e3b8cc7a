"""Which samples make step N: a pure function of the seed and N."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

PERMUTED_WHOLE = 1_000_000
MOST_LANES = 64
BLOCK = 8192
WINDOW = 2 * BLOCK


class SourceOrder:
    """An endless sequence of a source's rows, in which each epoch holds every row once.

    A small source is permuted whole. A large one is cut into blocks of neighbouring rows, which
    lie in the same tars. The blocks are shuffled and dealt into lanes, and each lane is shuffled
    again within windows. Positions take turns at the lanes, so that a place in the batch reads
    one lane for a whole epoch and its worker needs only that lane's tars.
    """

    def __init__(self, rows: int, per_batch: int, seed: Sequence[int]) -> None:
        self.rows, self.seed = rows, seed
        small = rows <= PERMUTED_WHOLE
        self.lanes = 1 if small else math.gcd(per_batch, MOST_LANES)
        self.block, self.window = (rows, rows) if small else (BLOCK, WINDOW)
        self._blocks = lru_cache(2)(self._shuffled_blocks)
        self._window = lru_cache(2 * self.lanes)(self._shuffled_window)

    def at(self, positions: Indices) -> Indices:
        epochs, within_epoch = np.divmod(positions, self.rows)
        along, lanes = np.divmod(within_epoch, self.lanes)
        windows, places = np.divmod(along, self.window)
        coordinates = zip(
            epochs.tolist(), lanes.tolist(), windows.tolist(), places.tolist(), strict=True
        )
        return np.array(
            [self._window(e, lane, w)[place] for e, lane, w, place in coordinates], np.int64
        )

    def _shuffled_blocks(self, epoch: int) -> tuple[Indices, Indices]:
        """Each block's first row, and where it starts in the shuffled sequence."""
        firsts = np.random.default_rng([*self.seed, 0, epoch]).permutation(
            np.arange(0, self.rows, self.block)
        )
        lengths = np.minimum(self.block, self.rows - firsts)
        return firsts, lengths.cumsum() - lengths

    def _shuffled_window(self, epoch: int, lane: int, window: int) -> Indices:
        shortest, longer = divmod(self.rows, self.lanes)
        lane_start, lane_length = lane * shortest + min(lane, longer), shortest + (lane < longer)
        end = min((window + 1) * self.window, lane_length)
        places = lane_start + np.arange(window * self.window, end)
        firsts, starts = self._blocks(epoch)
        blocks = starts.searchsorted(places, "right") - 1
        rng = np.random.default_rng([*self.seed, 1, epoch, lane, window])
        return rng.permutation(firsts[blocks] + places - starts[blocks])


class BatchOrder:
    """Mixes sources in exact counts, spread evenly so that every group holds the same mix."""

    def __init__(self, rows: Sequence[int], counts: Sequence[int], seed: int) -> None:
        self.counts = counts
        self.orders = [
            SourceOrder(total, count, [seed, source])
            for source, (total, count) in enumerate(zip(rows, counts, strict=True))
        ]
        # A lane's turns are put side by side, so that a worker's stretch holds whole lanes.
        turns = [
            np.argsort(np.arange(count) % order.lanes, kind="stable")
            for count, order in zip(counts, self.orders, strict=True)
        ]
        spread = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        layout = np.argsort(spread, kind="stable")
        self.sources = np.repeat(np.arange(len(counts)), counts)[layout]
        self._turns = np.concatenate(turns)[layout]

    def at(self, step: int, places: slice) -> tuple[Indices, Indices]:
        """The source and the row of the samples at these places in the step's batch."""
        sources, turns = self.sources[places], self._turns[places]
        rows = np.empty_like(turns)
        for source, (order, count) in enumerate(zip(self.orders, self.counts, strict=True)):
            own = sources == source
            rows[own] = order.at(step * count + turns[own])
        return sources, rows
