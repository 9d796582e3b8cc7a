"""What a manifest says of an index, added up from parts that may be written anywhere."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster.storage import Stored
from stages.hashing import digest
from stages.output import Output, Subset
from stages.shards.index import Row, to_rows

EXAMPLES_PER_REASON = 50
# What a later step can see of a sample. Where its bytes lie is left out.
VISIBLE = ("key", "source", "text", "captions", "labels", "classes", "columns", "sha256", "layout")


class Tally(NamedTuple):
    """Of rows' hashes: their sum, and their sum weighted by position, which tells their order."""

    rows: int = 0
    plain: int = 0
    weighted: int = 0

    @classmethod
    def of(cls, hashes: Sequence[int]) -> Self:
        return cls(len(hashes), sum(hashes), sum(map(int.__mul__, hashes, range(len(hashes)))))

    def then(self, later: "Tally") -> "Tally":
        weighted = self.weighted + later.weighted + self.rows * later.plain
        return Tally(self.rows + later.rows, self.plain + later.plain, weighted)


@dataclass(frozen=True)
class Part:
    file: Stored
    tallies: dict[str, Tally]
    """Of the kept rows by split, with all of them under the empty name."""
    tars: list[str]
    rejections: Counter[str]
    passing: int
    examples: list[Row]
    """The first few that were rejected for each reason."""

    @classmethod
    def of(cls, table: pa.Table, file: Stored) -> Self:
        is_kept = pc.equal(table["reason"], "")
        kept, rejected = table.filter(is_kept), table.filter(pc.invert(is_kept))
        hashes = np.array(row_hashes(kept), object)
        tallies = {"": Tally.of(hashes.tolist())} | {
            split: Tally.of(hashes[np.asarray(pc.equal(kept["split"], split))].tolist())
            for split in filter(None, pc.unique(kept["split"]).to_pylist())
        }
        rejections = Counter(rejected["reason"].to_pylist())
        named = rejected.select(["key", "source", "page", "reason", "detail"])
        examples = [
            row
            for reason in rejections
            for row in to_rows(
                named.filter(pc.equal(named["reason"], reason))[:EXAMPLES_PER_REASON]
            )
        ]
        passing = sum(rejected["passing"].to_pylist())
        return cls(file, tallies, pc.unique(kept["tar"]).to_pylist(), rejections, passing, examples)


def row_hashes(table: pa.Table) -> list[int]:
    cells = (
        pc.binary_join(column, "\x1e") if pa.types.is_list(column.type) else column
        for column in table.select(VISIBLE).columns
    )
    lines = pc.binary_join_element_wise(*cells, "\x1f").cast(pa.binary()).to_pylist()
    return [int.from_bytes(hashlib.sha256(line).digest()[:16]) for line in lines]


def summarise(parts: Sequence[Part], tars: Mapping[str, Stored], splits: Iterable[str]) -> Output:
    totals = dict.fromkeys(["", *splits], Tally())
    for part in parts:
        totals = {
            name: so_far.then(part.tallies.get(name, Tally())) for name, so_far in totals.items()
        }
    subsets = {
        name: Subset(
            digest=digest(total if name else {n: t for n, t in totals.items() if t.rows}),
            counts=[part.tallies.get(name, Tally()).rows for part in parts],
        )
        for name, total in totals.items()
    }
    rejections = sum((part.rejections for part in parts), Counter[str]())
    metrics: dict[str, int | float] = {"samples": totals[""].rows, "rejected": rejections.total()}
    metrics["retryable"] = sum(part.passing for part in parts)
    metrics |= {f"rejected/{reason}": count for reason, count in rejections.most_common()}
    metrics |= {f"split/{name}": total.rows for name, total in totals.items() if name}
    return Output(
        digest=subsets[""].digest,
        metrics=metrics,
        files=[part.file for part in parts],
        tars=[tars[path] for path in sorted({path for part in parts for path in part.tars})],
        subsets=subsets,
    )


def rejections_of(metrics: Mapping[str, float]) -> dict[str, int]:
    """By reason, the commonest first."""
    named = ((name.partition("/"), count) for name, count in metrics.items())
    return {
        reason: int(count) for (kind, _, reason), count in named if kind == "rejected" and reason
    }
