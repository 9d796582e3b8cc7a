"""Builds a dataset of pages, reading only those that are new."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from cluster.listing import MISSING, File
from stages.batching import batched
from stages.events import Artifact, Note, Progress
from stages.hashing import digest, digest_of_text
from stages.labels.labeller import Labeller
from stages.labels.prompts import DEFAULT_PROMPTS
from stages.ocr.drawing import draw_page
from stages.ocr.settings import PageLimits, ReadingSettings
from stages.ocr.shard import Input, PageWorker
from stages.ocr.stage import Ocr
from stages.output import Output
from stages.shards.dataset import Dataset
from stages.shards.index import Row
from stages.shards.pages import layout_of, text_of
from stages.shards.pool import Known, Pool
from stages.shards.spill import Spill
from stages.shards.splits import DEFAULT_SPLITS, split_of
from stages.shards.writer import PAGES_PER_PART, write_dataset
from stages.sources.files import stem
from stages.sources.folders import class_of
from stages.stage import Context

READING_REVISION = 1  # Raise it when a change to the code changes what is read.
DRAWN_PAGES = 6
SHARDS_PER_CORE, DOCUMENTS_PER_COUNT = 12, 500

Counted = tuple[Input, int]


def build_pages(context: Context, stage: Ocr) -> Output:
    reading = ReadingSettings.taken_from(stage)
    pool = Pool.open(context.storage, f"pages/{digest([READING_REVISION, reading.chosen()])[:16]}")
    worker = PageWorker(pool, reading, PageLimits.taken_from(stage))
    with Spill() as lookup, Spill() as rows:
        known = Known(pool, lookup, worker.policy, context.redo)
        earlier_tars = set(known.tars)
        counted = _count(context, worker, known, list(_documents(context, stage)))
        rows.extend((item.row.key, item.row) for item in _pages(counted))
        new = sum(1 for _ in _unread(counted, known))
        built = _read(context, worker, known, _unread(counted, known), new, stage.shard_size)
        tally = Counter[str]()
        finished = (_finished(Row._make(row), known, tally) for _, (row,) in rows.groups())
        output = write_dataset(
            context, finished, known.tars, stage.split_names(), stage.max_rejected, PAGES_PER_PART
        )
        known.settle()
    if unread := tally["unread_lines"]:
        context.log(Note(f"{unread:,} lines could not be read; each page lists its own as unread."))
    _log_pages(context, Dataset(context.storage, output))
    reused = sum(tar.path in earlier_tars for tar in output.tars)
    work = {"processed": new, "shards_built": built, "shards_reused": reused}
    output = output.with_fields(stored_with=reading.chosen())
    return output.with_metrics(documents=len(counted), **tally, **work)


def _documents(context: Context, stage: Ocr) -> Iterator[Input]:
    """A row for each, which its pages' rows are copies of."""
    files = context.files["source"]
    folders = {label for file in files for label in class_of(file.name)}
    label = Labeller(folders, "", {}, DEFAULT_PROMPTS)
    annotations = defaultdict(list)
    for file in context.files.get("annotations", ()):
        annotations[_bare_name(file)].append(file)
    namesakes = Counter(map(_bare_name, files))
    for file in files:
        key, shares = digest_of_text(file.name), stage.splits or DEFAULT_SPLITS
        row = Row(key, file.name, split=split_of(key, shares), content=file.content)
        if (labelled := label(row, class_of(file.name))).classes:
            row = labelled._replace(text="")
        own = annotations.get(_bare_name(file), [])
        if len(own) > 1 or namesakes[_bare_name(file)] > 1:
            own = [other for other in own if _folders(other) == _folders(file)]
        if file.size == MISSING:
            row = row._replace(reason="missing_file")
        elif len(own) == 1:
            row = row._replace(content=f"{row.content}+{own[0].content}")
        elif stage.annotations:
            row = row._replace(
                reason="no_annotation", detail=f"{len(own)} files have its name, not 1"
            )
        yield Input(row, file.url, own[0] if own else None)


def _bare_name(file: File) -> str:
    return stem(posixpath.basename(file.name)).lower().removeprefix("gt_")


def _folders(file: File) -> list[str]:
    parts = posixpath.dirname(file.name).lower().split("/")
    return [part for part in parts if part not in ("", "images", "annotations")]


def _count(
    context: Context, worker: PageWorker, known: Known, documents: Sequence[Input]
) -> list[Counted]:
    """Opens only documents whose first page no earlier run has read."""
    counted, unknown = [], []
    for item in documents:
        if refused := item.row if item.row.reason else known.complete(item.row):
            counted.append((item._replace(row=refused), 0))
        elif (first := known.complete(_page(item, 1).row)) and first.layout:
            counted.append((item, layout_of(first.layout)["pages"]))
        else:
            unknown.append(item)
    batches = batched(unknown, DOCUMENTS_PER_COUNT)
    for batch in context.cluster.map(worker.count, batches) if unknown else ():
        counted += batch
        context.log(Progress(0, None, f"{len(counted):,} of {len(documents):,} documents opened"))
        if broken := [item.row for item, pages in batch if not pages]:
            known.add(worker.pool.write_shard(known.name_for(broken), ((r, None) for r in broken)))
    return sorted(counted, key=lambda pair: pair[0].row.key)


def _page(document: Input, number: int) -> Input:
    key = digest_of_text(f"{document.row.source}#page={number}")
    return document._replace(row=document.row._replace(key=key, page=number))


def _pages(counted: Sequence[Counted]) -> Iterator[Input]:
    """A document at a time, so that a reader opens each one once."""
    for document, pages in counted:
        yield from (_page(document, n + 1) for n in range(pages)) if pages else [document]


def _unread(counted: Sequence[Counted], known: Known) -> Iterator[Input]:
    return (item for item in _pages(counted) if item.row.page and not known.complete(item.row))


def _read(
    context: Context, worker: PageWorker, known: Known, new: Iterator[Input], count: int, most: int
) -> int:
    """Adds the pages to `known`, and returns the number of shards that they filled."""
    if not count:
        return 0
    size = min(most, math.ceil(count / (SHARDS_PER_CORE * context.cluster.resources().cpus)))
    shards = ((known.name_for([item.row for item in own]), own) for own in batched(new, size))
    done = built = 0
    context.log(Progress(0, count, f"0 of {count:,} new pages"))
    for receipt in context.cluster.map_with(worker.writer, shards):
        known.add(receipt)
        done, built = done + receipt.inputs, built + 1
        context.log(Progress(done, count, f"{done:,} of {count:,} new pages"))
    return built


def _finished(listed: Row, known: Known, tally: Counter[str]) -> Row:
    row = listed if listed.reason else known.complete(listed)
    assert row, "Every new page has been given to a shard."
    if row.reason:
        return row
    layout = layout_of(row.layout)
    tally[f"read_by/{layout['read_by'].replace('+', '_and_')}"] += 1
    tally.update(words=len(layout["words"]), regions=len(layout["regions"]))
    tally.update(unread_lines=len(layout["unread"]), blank=not layout["words"])
    return row._replace(text=text_of(layout))


def _log_pages(context: Context, dataset: Dataset) -> None:
    rows = dataset.first_rows(DRAWN_PAGES)
    for row, image in zip(rows, dataset.images(rows), strict=True):
        name = "".join(c if c.isalnum() else "-" for c in stem(row.source))[-80:]
        drawn = draw_page(image, layout_of(row.layout))
        context.log(Artifact(f"pages/{name}-{row.page}.jpg", drawn, [row.key]))
