"""Cuts URL lists into numbered shards, with their columns named as img2dataset names them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from cluster.listing import File
from stages.batching import batched
from stages.download.layout import OUTPUT_NAME
from stages.download.options import DownloadOptions
from stages.download.shard import Shard
from stages.errors import SettingsError
from stages.hashing import digest
from stages.sources.columns import ImageTable
from stages.sources.entry import Wanted, as_texts
from stages.sources.files import TABLE_SUFFIXES, suffix
from stages.stage import files_at

# The narrowest first. A text file declares no types, so they are recognised by their look.
LOOKS = {
    pa.int64(): re.compile(
        r"-?(0|[1-9]\d{0,17}|[1-8]\d{18}|9[01]\d{17}|92[01]\d{16}|922[0-2]\d{15})"
    ),
    pa.float64(): re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,2})?"),
    pa.bool_(): re.compile("true|false", re.I),
}


def open_lists(options: DownloadOptions) -> list[ImageTable]:
    files, form = files_at(options.url_list, "url_list"), options.input_format
    if options.url_list == options.output_folder:  # As in the recipe for LAION-Aesthetics.
        files = [f for f in files if not OUTPUT_NAME.fullmatch(f.name.partition("/")[0])] or files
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
    numbers = count(first)
    for table in lists:
        name, sources = table.table.file.name, _sources(table, options)
        types = _types(table, [sources[column] for column in options.copied_columns])
        for batch in batched(table.rows(), options.number_sample_per_shard):
            faults = {
                i: f"{name}:{row.line}: {row.error}" for i, row in enumerate(batch) if row.error
            }
            cells = {
                ours: [row.cells.get(theirs) for row in batch] for ours, theirs in sources.items()
            }
            columns = {
                ours: _typed(values, types[sources[ours]])
                if ours in options.copied_columns
                else _texts(values)
                for ours, values in cells.items()
            }
            contents = to_json(
                [c.to_pylist() for c in columns.values()], bytes_mode="hex", fallback=str
            )
            fingerprint = digest([options.shaping_flags, contents.decode()])
            yield Shard(next(numbers), pa.table(columns), faults, fingerprint)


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


def _types(table: ImageTable, columns: Sequence[str]) -> Mapping[str, pa.DataType | None]:
    """From the whole list, so that all of its shards agree. None stands for nested JSON."""
    if table.table.types or not columns:
        return table.table.types
    possible: dict[str, list[pa.DataType | None]] = {
        name: [*LOOKS, pa.string()] for name in columns
    }
    for row in table.rows():
        for name, kinds in possible.items():
            if isinstance(cell := row.cells.get(name), list | dict):
                kinds[:] = [None]
            elif cell not in (None, "") and len(kinds) > 1:
                kinds[:] = [k for k in kinds if k not in LOOKS or LOOKS[k].fullmatch(str(cell))]
    return {name: kinds[0] for name, kinds in possible.items()}


def _typed(cells: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if all(isinstance(cell, str | None) for cell in cells) and kind in LOOKS:
            return _texts(cells).cast(kind)
        return pa.array(cells, kind)
    return _texts(cells)
