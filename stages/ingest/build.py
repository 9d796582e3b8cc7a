"""Builds a dataset from a source's entries, processing only the images that are new."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from stages.batching import batched
from stages.events import Artifact, Progress
from stages.fetch.settings import FetchSettings
from stages.hashing import digest, digest_of_text
from stages.images.settings import PixelSettings
from stages.images.sheet import SHEET_SAMPLES, contact_sheet
from stages.ingest.base import ImageStage
from stages.ingest.shard import Input, ShardWriter
from stages.output import Output
from stages.shards.dataset import Dataset
from stages.shards.index import Row
from stages.shards.pool import Known, Pool
from stages.shards.spill import Spill
from stages.shards.writer import write_dataset
from stages.sources.entry import Entry
from stages.stage import Context

PIXEL_REVISION = 1  # Raise it when a change to the code changes stored images.
SHARDS_PER_CORE = 4
SMALLEST_SHARD = 100

Describe = Callable[[Row, list[str]], Row]
"""Fills in a row's text from the captions or labels that its source gave, or rejects it."""


def build_dataset(
    context: Context, stage: ImageStage, entries: Iterable[Entry], describe: Describe
) -> Output:
    pixels, fetching = PixelSettings.taken_from(stage), FetchSettings.taken_from(stage)
    pool = Pool(context.storage, f"images/{digest([PIXEL_REVISION, pixels.chosen()])[:16]}")
    policy = digest(fetching.chosen())[:8]
    with Spill() as listed, Spill() as rows, Spill() as lookup, Spill() as missing:
        known = Known(pool, lookup, policy)
        earlier_tars = set(known.tars)
        listed.extend((digest_of_text(entry.source), entry) for entry in entries)
        new = 0
        for batch in batched(_merge(listed, describe), 10_000):
            described = [(stage.with_split(row), place) for row, place in batch]
            completed = [row if row.reason else known.complete(row) for row, _ in described]
            pairs = list(zip(described, completed, strict=True))
            rows.extend((row.key, (bool(done), *(done or row))) for (row, _), done in pairs)
            missing.extend((row.key, (*place, *row)) for (row, place), done in pairs if not done)
            new += completed.count(None)

        built = 0
        if new:
            writer = ShardWriter(pool, pixels, fetching, policy)
            built = _write_shards(context, writer, known, missing, new, stage.shard_size)
        splits = stage.split_names() or []
        output = write_dataset(
            context, _finished(rows, known), known.tars, splits, stage.max_rejected
        )
        known.settle()

    log_samples(context, output)
    reused = sum(tar.path in earlier_tars for tar in output.tars)
    return output.with_metrics(processed=new, shards_built=built, shards_reused=reused)


def log_samples(context: Context, output: Output) -> None:
    dataset = Dataset(context.storage, output)
    rows = list(islice(dataset.rows(), SHEET_SAMPLES))
    sheet = contact_sheet(dataset.images(rows), [[row.text] for row in rows])
    context.log(Artifact("samples.png", sheet))


def _merge(listed: Spill, describe: Describe) -> Iterator[tuple[Row, tuple[str, int, int | None]]]:
    """One row for each image, in key order, with where to read the image."""
    for key, group in listed.groups():
        entries = list(map(Entry._make, group))
        first = entries[0]
        row = Row(key, first.source, columns=first.columns, content=first.content)
        if first.reason:
            row = row._replace(reason=first.reason, detail=first.detail)
        else:
            row = describe(row, [text for entry in entries for text in entry.texts])
        yield row, (first.url, first.offset, first.size)


def _write_shards(
    context: Context, writer: ShardWriter, known: Known, missing: Spill, count: int, largest: int
) -> int:
    even = math.ceil(count / (SHARDS_PER_CORE * context.cluster.resources().cpus))
    size = min(largest, max(even, SMALLEST_SHARD))
    inputs = (Input(Row._make(value[3:]), *value[:3]) for _, (value,) in missing.groups())
    shards = (_named(known, batch) for batch in batched(inputs, size))
    done = built = 0
    context.log(Progress(0, count, f"0 of {count:,} new images"))
    for receipt in context.cluster.map(writer, shards):
        known.add(receipt)
        done, built = done + receipt.inputs, built + 1
        context.log(Progress(done, count, f"{done:,} of {count:,} new images"))
    return built


def _named(known: Known, inputs: Sequence[Input]) -> tuple[str, Sequence[Input]]:
    return known.name_for([item.row for item in inputs]), inputs


def _finished(rows: Spill, known: Known) -> Iterator[Row]:
    for _, ((done, *fields),) in rows.groups():
        row = Row._make(fields) if done else known.complete(Row._make(fields))
        assert row, "Every new input has been given to a shard."
        yield row
