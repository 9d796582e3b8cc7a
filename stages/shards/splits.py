"""Splits by a stable hash, so that a sample stays on its side as the dataset grows."""

import math
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, Field

from stages.hashing import fraction

DEFAULT_SPLITS = {"train": 0.8, "val": 0.1, "test": 0.1}


def _check(shares: dict[str, float]) -> dict[str, float]:
    if not math.isclose(total := sum(shares.values()), 1):
        raise ValueError(f"the shares add up to {total:g}; make them add up to 1")
    return shares


SplitName = Annotated[str, Field(pattern=r"^[\w-]+$")]
Splits = Annotated[dict[SplitName, Annotated[float, Field(gt=0)]], AfterValidator(_check)]


def split_of(group: str, shares: Mapping[str, float]) -> str:
    position = fraction(group, "split")
    # By name, so that the order in which the splits are written does not matter.
    for name in sorted(shares):
        position -= shares[name]
        if position < 0:
            break
    return name
