"""Cuts URL lists into numbered shards, with their columns named as img2dataset names them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from cluster.listing import File
from stages.batching import batched
from stages.download.options import DownloadOptions
from stages.download.shard import Shard
from stages.errors import SettingsError
from stages.hashing import digest, digest_of_text
from stages.sources.columns import ImageTable
from stages.sources.entry import Wanted, as_texts
from stages.sources.files import TABLE_SUFFIXES, suffix
from stages.stage import files_at

NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?")
# Flags that leave a finished shard as it is.
INCIDENTAL = {"url_list", "output_folder", "processes_count", "thread_count", "timeout", "retries"}
INCIDENTAL |= {"enable_wandb", "wandb_project", "distributor", "subjob_size", "max_shard_retry"}
INCIDENTAL |= {"incremental_mode", "per_host", "input_format", "url_col", "user_agent_token"}


def open_lists(options: DownloadOptions) -> list[ImageTable]:
    files, form = files_at(options.url_list, "url_list"), options.input_format
    if len(files) > 1:
        files = [
            f
            for f in files
            if (f.name.endswith(f".{form}") if form else suffix(f.name) in TABLE_SUFFIXES)
        ]
    if not files:
        raise SettingsError(
            f"{options.url_list} holds no {form or 'list'} file; check input_format."
        )
    kept = [*options.copied_columns, *(options.verify_hash or ())[:1]]
    wanted = Wanted(
        "caption", [options.caption_col] if options.caption_col else None, options.url_col, kept
    )
    return [ImageTable.open(_read_as(file, form), wanted) for file in files]


def _read_as(file: File, form: str | None) -> File:
    ending = form or ("" if suffix(file.name) in TABLE_SUFFIXES else "txt")
    if not ending or suffix(file.name) == ending.removesuffix(".gz"):
        return file
    return file._replace(name=f"{file.name}.{ending}")


def shards_of(lists: Sequence[ImageTable], options: DownloadOptions, first: int) -> Iterator[Shard]:
    """Each list begins a new shard."""
    flags = digest(
        {key: str(value) for key, value in options.chosen().items() if key not in INCIDENTAL}
    )
    batches = (
        (table, batch)
        for table in lists
        for batch in batched(table.rows(), options.number_sample_per_shard)
    )
    for number, (table, batch) in enumerate(batches, first):
        name = table.table.file.name
        faults = {i: f"{name}:{row.line}: {row.error}" for i, row in enumerate(batch) if row.error}
        sources = _sources(table, options)
        cells = {ours: [row.cells.get(theirs) for row in batch] for ours, theirs in sources.items()}
        texts = {"url", "caption", *(options.verify_hash or ())[1:]}
        columns = {
            ours: _texts(values)
            if ours in texts
            else _typed(values, table.table.types.get(sources[ours]))
            for ours, values in cells.items()
        }
        fingerprint = digest_of_text(
            flags
            + to_json(
                [c.to_pylist() for c in columns.values()], bytes_mode="hex", fallback=str
            ).decode()
        )
        yield Shard(number, pa.table(columns), faults, fingerprint)


def _sources(table: ImageTable, options: DownloadOptions) -> dict[str, str]:
    """The list's name for each column of the output, in the output's order."""
    sources = {name: table.kept[name] for name in options.copied_columns}
    if options.caption_col:
        sources["caption"] = table.texts[0]
    if options.verify_hash:
        sources[options.verify_hash[1]] = table.kept[options.verify_hash[0]]
    return sources | {"url": table.image}


def _texts(cells: Sequence[Any]) -> pa.Array:
    texts = (" ".join(as_texts(cell)) for cell in cells)
    return pa.array([text.encode(errors="replace").decode() or None for text in texts], pa.string())


def _typed(cells: Sequence[Any], declared: pa.DataType | None) -> pa.Array:
    """Text files declare no types, so a column of numbers is recognised by its look."""
    if declared:
        return pa.array(cells, declared)
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if not all(isinstance(cell, str | None) for cell in cells):
            return pa.array(cells)
    column = _texts(cells)
    if column.null_count < len(cells) and all(
        NUMBER.fullmatch(str(cell)) for cell in cells if cell
    ):
        for kind in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowException):
                return column.cast(kind)
    return column
