"""Builds a dataset from a source's entries, processing only the images that are new."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

from stages.batching import batched
from stages.errors import SettingsError
from stages.fetch.settings import PACE, FetchSettings
from stages.hashing import digest, digest_of_text
from stages.images.settings import PixelSettings
from stages.ingest.backlog import Backlog
from stages.ingest.base import ImageStage
from stages.ingest.shard import Input, ShardWriter
from stages.output import Output
from stages.shards.index import Row
from stages.shards.pool import Known, Pool
from stages.shards.spill import Spill
from stages.shards.writer import log_samples, write_dataset
from stages.sources.entry import Entry, as_columns
from stages.stage import Context

PIXEL_REVISION = 1  # Raise it when a change to the code changes stored images.

Describe = Callable[[Row, list[str]], Row]
"""Fills in a row's text from the captions or labels that its source gave, or rejects it."""


def build_dataset(
    context: Context, stage: ImageStage, entries: Iterable[Entry], describe: Describe
) -> Output:
    pixels, fetching = PixelSettings.taken_from(stage), FetchSettings.taken_from(stage)
    pool = Pool.open(context.storage, f"images/{digest([PIXEL_REVISION, pixels.chosen()])[:16]}")
    policy = digest({key: value for key, value in fetching.chosen().items() if key not in PACE})[:8]
    with Spill() as listed, Spill() as rows, Spill() as lookup, Spill() as waiting:
        known = Known(pool, lookup, policy, context.redo)
        earlier_tars = set(known.tars)
        if not earlier_tars:
            context.cluster.resources()  # There is surely work, so Ray can start up meanwhile.
        listed.extend((digest_of_text(entry.source), entry) for entry in entries)
        backlog = Backlog(waiting)
        for inputs in batched(_merge(listed, stage, describe), 10_000):
            done = [item.row if item.row.reason else known.complete(item.row) for item in inputs]
            pairs = list(zip(inputs, done, strict=True))
            rows.extend((item.row.key, (bool(row), *(row or item.row))) for item, row in pairs)
            backlog.extend([item for item, row in pairs if not row])

        writer = ShardWriter(pool, pixels, policy, stage.hash_column, stage.blur_column)
        built = backlog.process(context, writer, fetching, known, stage.shard_size)
        finished = map(stage.within_limits, _finished(rows, known))
        output = write_dataset(
            context, finished, known.tars, stage.split_names() or [], stage.max_rejected
        )
        known.settle()

    log_samples(context, output)
    reused = sum(tar.path in earlier_tars for tar in output.tars)
    output = output.with_fields(stored_with=pixels.chosen())
    return output.with_metrics(processed=backlog.count, shards_built=built, shards_reused=reused)


def _merge(listed: Spill, stage: ImageStage, describe: Describe) -> Iterator[Input]:
    """One row for each image, in key order, with where to read the image."""
    unseen, readable = set(stage.kept_columns()), False
    for key, group in listed.groups():
        entries = list(map(Entry._make, group))
        first = entries[0]
        row = Row(key, first.source, columns=_merged_columns(entries, stage), content=first.content)
        readable = readable or not first.reason
        if unseen and row.columns:
            unseen -= {name for name, cell in json.loads(row.columns).items() if cell is not None}
        if first.reason:
            row = row._replace(reason=first.reason, detail=first.detail)
        else:
            row = describe(
                stage.with_version(row), [text for entry in entries for text in entry.texts]
            )
        yield Input(stage.with_split(row), first.url, first.offset, first.size)
    if unseen and readable:
        raise SettingsError(f"No sample has a value for {min(unseen)}; check its name.", "source")


def _merged_columns(entries: Sequence[Entry], stage: ImageStage) -> str:
    """Where an image's rows disagree in a column that is only carried along, it becomes a list."""
    if len({entry.columns for entry in entries}) == 1:
        return entries[0].columns
    rows = [json.loads(entry.columns or "{}") for entry in entries]
    for name in set(stage.keep_columns) - set(stage.used_columns()):
        cells = list({json.dumps(row.get(name)): row.get(name) for row in rows}.values())
        rows[0][name] = cells if len(cells) > 1 else cells[0]
    return as_columns(rows[0])


def _finished(rows: Spill, known: Known) -> Iterator[Row]:
    for _, ((done, *fields),) in rows.groups():
        row = Row._make(fields) if done else known.complete(Row._make(fields))
        assert row, "Every new input has been given to a shard."
        yield row
