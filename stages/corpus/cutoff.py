"""The value that a share of all values reach, found without gathering them."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stages.corpus.corpus import Corpus

BINS = 1 << 14
Values = NDArray[np.float64]


def cutoff(
    corpus: Corpus, values_of: Callable[[pa.Table], Values], wanted: Callable[[int], int]
) -> float:
    """Of values in [0, 1), the least among the highest `wanted(total)`."""

    def bins_of(values: Values) -> NDArray[np.int64]:
        return (values * BINS).astype(np.int64)

    counts = corpus.each(
        lambda b: np.bincount(bins_of(values_of(b)), minlength=BINS), corpus.blocks
    )
    from_top = np.sum(list(counts.values()), 0)[::-1].cumsum()
    if not (count := min(wanted(int(from_top[-1])), from_top[-1])):
        return math.inf
    depth = int(np.searchsorted(from_top, count))

    def in_last_bin(block: pa.Table) -> Values:
        values = values_of(block)
        return values[bins_of(values) == BINS - 1 - depth]

    last = np.sort(np.concatenate(list(corpus.each(in_last_bin, corpus.blocks).values())))
    return float(last[from_top[depth] - count])
