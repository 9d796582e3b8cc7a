"""How a global batch is divided: among sources, into fixed groups, and among workers."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

LARGEST_GROUP = 64
FEWEST_GROUPS = 4


def even_parts(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def group_sizes(batch_size: int) -> list[int]:
    """Batch statistics are taken over these, so they depend on nothing but the batch size."""
    groups = max(FEWEST_GROUPS, math.ceil(batch_size / LARGEST_GROUP))
    return even_parts(batch_size, min(groups, batch_size))


def check_batch(batch_size: int, sources: int, workers: int) -> None:
    if batch_size < sources:
        raise ValueError(f"a batch of {batch_size} cannot hold {sources} sources; raise batch_size")
    if (groups := len(group_sizes(batch_size))) < workers:
        enough = workers if workers <= FEWEST_GROUPS else workers * LARGEST_GROUP
        raise ValueError(
            f"a batch of {batch_size} serves at most {groups} workers; set batch_size to {enough}"
        )


def source_counts(batch_size: int, shares: Sequence[float]) -> list[int]:
    """The samples that each source gives to every batch: at least one."""
    exact = [batch_size * share / sum(shares) for share in shares]
    counts = [max(1, math.floor(count)) for count in exact]
    while surplus := sum(counts) - batch_size:
        direction = 1 if surplus > 0 else -1
        movable = (index for index, count in enumerate(counts) if count > direction)
        counts[max(movable, key=lambda i: direction * (counts[i] - exact[i]))] -= direction
    return counts


def micro_batches(
    batch_size: int, rank: int, workers: int, limit: int
) -> tuple[int, list[list[int]]]:
    """Where a worker's samples start in the batch, and the groups of each of its micro-batches."""
    groups = group_sizes(batch_size)
    held = even_parts(len(groups), workers)
    first = sum(held[:rank])
    own = groups[first : first + held[rank]]
    # As many on every worker, since sharded workers exchange weights in each.
    parts = min(held[-1], math.ceil(held[0] / max(1, limit // groups[0])))
    ends = [0, *accumulate(even_parts(len(own), parts))]
    return sum(groups[:first]), [own[start:end] for start, end in pairwise(ends)]
