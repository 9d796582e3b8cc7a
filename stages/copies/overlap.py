from collections.abc import Sequence

import numpy as np

from stages.copies.groups import copy_ties, elect
from stages.corpus.corpus import Corpus
from stages.corpus.rows import Role
from stages.shards.dataset import Dataset
from stages.stage import Context


def count_seen(context: Context, scored: Dataset, taught: Sequence[Dataset]) -> int:
    """How many of the scored images have a copy or a near-copy among the taught ones."""
    with Corpus.sized_for(context, [scored, *taught]) as corpus:
        corpus.add([scored], Role.INPUT)
        corpus.add(taught, Role.HELD_OUT)
        counts = corpus.each(
            lambda members: np.sum(
                np.asarray(members["role"]) != np.asarray(members["leader_role"])
            ),
            elect(corpus, copy_ties(corpus, near=True)),
        )
    return int(sum(counts.values()))
