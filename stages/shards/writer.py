"""Writes a dataset's index, and accounts for every input on the way."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from pydantic_core import to_json

from cluster.errors import Failure
from cluster.storage import Stored
from stages.batching import batched
from stages.events import Artifact, Note
from stages.hashing import DIGEST_CHARACTERS
from stages.output import Output, Subset
from stages.shards.index import Row, to_parquet, to_table
from stages.stage import Context

ROWS_PER_PART = 10_000
EXAMPLES_PER_REASON = 50
# What a later step can see of a sample. Where its bytes lie is left out.
_visible = attrgetter(
    "key", "source", "text", "captions", "labels", "classes", "columns", "sha256", "layout"
)


class _Tally:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.counts: list[int] = []

    def add_part(self, lines: Sequence[bytes]) -> None:
        self.hash.update(b"".join(lines))
        self.counts.append(len(lines))

    def subset(self) -> Subset:
        return Subset(digest=self.hash.hexdigest()[:DIGEST_CHARACTERS], counts=self.counts)


class _Rejections:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.passing = 0
        self.examples: defaultdict[str, list[dict[str, str]]] = defaultdict(list)

    def add(self, row: Row) -> None:
        self.counts[row.reason] += 1
        self.passing += row.passing
        if self.counts[row.reason] <= EXAMPLES_PER_REASON:
            source = row.source[:200] + (f", page {row.page}" if row.page else "")
            self.examples[row.reason].append({"source": source, "detail": row.detail})

    def main_reasons(self) -> str:
        lines = []
        for reason, count in self.counts.most_common(5):
            example = ": ".join(filter(None, self.examples[reason][0].values()))
            lines.append(f"\n  {count:,} {reason}, such as {example}")
        return "".join(lines)


def write_dataset(
    context: Context,
    rows: Iterable[Row],
    tars: Mapping[str, Stored],
    splits: Iterable[str],
    max_rejected: float,
    rows_per_part: int = ROWS_PER_PART,
) -> Output:
    """Writes rows that are in key order. Fails past the rejection budget, or with nothing kept."""
    whole, by_split = _Tally(), {name: _Tally() for name in splits}
    rejections = _Rejections()
    parts: list[Stored] = []
    used: set[str] = set()
    for part in batched(rows, rows_per_part):
        name = f"index-{len(parts):05}.parquet"
        parts.append(context.write(name, to_parquet(to_table(part))))
        kept = [(to_json(_visible(row)), row.split) for row in part if not row.reason]
        whole.add_part([line + split.encode() for line, split in kept])
        for name, tally in by_split.items():
            tally.add_part([line for line, split in kept if split == name])
        for row in part:
            if row.reason:
                rejections.add(row)
            else:
                used.add(row.tar)

    samples, rejected = sum(whole.counts), rejections.counts.total()
    summary = f"{rejected:,} of {samples + rejected:,} inputs were rejected"
    if rejected:
        context.log(Artifact("rejected.json", to_json(rejections.examples, indent=1)))
    if not samples:
        cause = f"{summary}:{rejections.main_reasons()}" if rejected else "the source is empty."
        raise Failure(f"Nothing was kept; {cause}")
    if rejected > max_rejected * (samples + rejected):
        raise Failure(
            f"{summary}, more than max_rejected ({max_rejected:g}) allows:"
            f"{rejections.main_reasons()}\nMend the cause and run again, or raise max_rejected."
        )
    if rejected:
        advice = f"\n{rejections.passing:,} may work another time: `reprocess --failed` tries them."
        context.log(
            Note(f"{summary}:{rejections.main_reasons()}{advice * bool(rejections.passing)}")
        )
    subsets = {"": whole.subset()} | {name: tally.subset() for name, tally in by_split.items()}
    metrics: dict[str, int | float] = {"samples": samples, "rejected": rejected}
    metrics["retryable"] = rejections.passing
    metrics |= {f"rejected/{reason}": count for reason, count in rejections.counts.most_common()}
    metrics |= {f"split/{name}": sum(tally.counts) for name, tally in by_split.items()}
    return Output(
        digest=subsets[""].digest,
        metrics=metrics,
        files=parts,
        tars=[tars[path] for path in sorted(used)],
        subsets=subsets,
    )
