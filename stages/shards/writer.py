"""Writes a dataset's index, and accounts for every input on the way."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import pyarrow as pa
from pydantic_core import to_json

from cluster.errors import Failure
from cluster.storage import Storage, Stored
from stages.batching import batched
from stages.events import Artifact, Note
from stages.output import Output
from stages.shards.blocklist import Blocklist
from stages.shards.dataset import Dataset, stored_images
from stages.shards.index import Row, to_parquet, to_table
from stages.shards.summary import EXAMPLES_PER_REASON, Part, rejections_of, summarise
from stages.stage import Context

ROWS_PER_PART, PAGES_PER_PART = 10_000, 1000


def write_part(storage: Storage, path: str, table: pa.Table) -> Part:
    return Part.of(table, storage.write(path, to_parquet(table)))


def write_dataset(
    context: Context,
    rows: Iterable[Row],
    tars: Mapping[str, Stored],
    splits: Iterable[str],
    max_rejected: float,
    rows_per_part: int = ROWS_PER_PART,
) -> Output:
    """Writes rows that are in key order."""
    allowed = map(Blocklist.read(context.storage).applied, rows)
    parts = [
        write_part(context.storage, context.path(f"index-{number:05}.parquet"), to_table(batch))
        for number, batch in enumerate(batched(allowed, rows_per_part))
    ]
    return account_for(context, parts, summarise(parts, tars, splits), max_rejected)


def account_for(
    context: Context, parts: Sequence[Part], output: Output, max_rejected: float
) -> Output:
    """Logs what was rejected. Fails past the budget, or with nothing kept."""
    samples, rejected, passing = map(
        output.metrics.__getitem__, ("samples", "rejected", "retryable")
    )
    summary = f"{rejected:,} of {samples + rejected:,} inputs were rejected"
    reasons = _log_rejections(context, parts, rejections_of(output.metrics)) if rejected else ""
    if not samples:
        cause = f"{summary}:{reasons}" if rejected else "the source is empty."
        raise Failure(f"Nothing was kept; {cause}")
    if rejected - output.metrics.get("rejected/forgotten", 0) > max_rejected * (samples + rejected):
        raise Failure(
            f"{summary}, more than max_rejected ({max_rejected:g}) allows:"
            f"{reasons}\nMend the cause and run again, or raise max_rejected."
        )
    if rejected:
        advice = f"\n{passing:,} may work another time: `reprocess --failed` tries them."
        context.log(Note(f"{summary}:{reasons}{advice * bool(passing)}"))
    return output


def _log_rejections(context: Context, parts: Sequence[Part], counts: Mapping[str, int]) -> str:
    """Returns a line for each main reason."""
    examples, keys = defaultdict[str, list[dict[str, str]]](list), []
    for row in (row for part in parts for row in part.examples):
        if len(examples[row.reason]) < EXAMPLES_PER_REASON:
            source = row.source[:200] + (f", page {row.page}" if row.page else "")
            examples[row.reason].append({"source": source or row.key, "detail": row.detail})
            keys += [row.key] if row.source else []
    context.log(Artifact("rejected.json", to_json(examples, indent=1), keys))
    return "".join(
        f"\n  {count:,} {reason}, such as {': '.join(filter(None, examples[reason][0].values()))}"
        for reason, count in islice(counts.items(), 5)
    )


def log_samples(context: Context, output: Output) -> None:
    from stages.images.sheet import SHEET_SAMPLES, contact_sheet

    rows = Dataset(context.storage, output).first_rows(SHEET_SAMPLES)
    images = list(stored_images(context.storage, rows))
    if not all(images):
        return context.log(Note("A stored image is damaged; `verify --repair` rebuilds it."))
    sheet = contact_sheet(filter(None, images), [[row.text] for row in rows])
    return context.log(Artifact("samples.png", sheet, [row.key for row in rows]))
