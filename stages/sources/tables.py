"""The one reader of users' tables: delimited text, JSON, JSON Lines and parquet, streamed."""

import csv
import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from gzip import BadGzipFile
from itertools import islice
from typing import Any, NamedTuple

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from cluster.listing import File
from stages.errors import SettingsError
from stages.sources.delimited import IsValue, find_layout, split_rows
from stages.sources.files import is_text, open_bytes, open_text, suffix

SAMPLE_ROWS = 100
LONGEST_LINE = 1 << 20
OVERLONG = f"it is longer than {LONGEST_LINE} characters"
NOT_UTF8 = "is not UTF-8 text; save it as UTF-8"

Mend = Callable[[list[str], str], list[str] | None]
"""Given too many cells and their delimiter, joins those that belong together, if it can tell."""

csv.field_size_limit(max(LONGEST_LINE, csv.field_size_limit()))


class TableRow(NamedTuple):
    line: int
    cells: dict[str, Any]
    error: str = ""


def plain_name(column: str) -> str:
    """The same for `Image URL`, `image_url` and `imageUrl`."""
    return re.sub(r"[\W_]+", "", column.casefold())


class Table(ABC):
    file: File
    columns: list[str]
    types: Mapping[str, pa.DataType] = {}
    """Of the columns, where the file declares them."""

    @abstractmethod
    def _rows(self, columns: Collection[str], mend: Mend | None) -> Iterator[TableRow]: ...

    def rows(self, columns: Collection[str], mend: Mend | None = None) -> Iterator[TableRow]:
        """Rows with at least these columns, or with an error. Blank ones are skipped."""
        with _explained(self.file):
            yield from self._rows(columns, mend)

    def sample(self) -> list[dict[str, Any]]:
        return [row.cells for row in islice(self.rows(self.columns), SAMPLE_ROWS) if not row.error]

    def column(self, name: str, setting: str) -> str:
        """The column that the user means, however its letters are cased or spaced."""
        matches = [column for column in self.columns if plain_name(column) == plain_name(name)]
        if not matches:
            raise SettingsError(f"{self} has no column {name}.", setting)
        return name if name in matches else matches[0]

    def __str__(self) -> str:
        return f"{self.file.name} (with the columns {', '.join(self.columns)[:300]})"


def open_table(file: File, headings: Collection[str], is_value: IsValue) -> Table:
    """`headings` are likely column names. With `is_value`, they tell a header from a title."""
    with _explained(file):
        if suffix(file.name) == "parquet":
            return _Parquet(file)
        if suffix(file.name) in ("json", "jsonl", "ndjson"):
            return _Json(file)
        plain = set(map(plain_name, headings))
        return _Delimited(file, lambda cell: plain_name(cell) in plain, is_value)


@contextmanager
def _explained(file: File) -> Iterator[None]:
    damage = (ValueError, RecursionError, EOFError, BadGzipFile, zlib.error)
    try:
        yield
    except (*damage, pa.ArrowException, ijson.JSONError) as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(f"{file.name} cannot be read: {cause}.", "source") from error


def _lines(file: File) -> Iterator[str]:
    with open_text(file) as text:
        for line in iter(partial(text.readline, LONGEST_LINE), ""):
            overlong = False
            while len(line) == LONGEST_LINE and not line.endswith("\n"):
                line, overlong = text.readline(LONGEST_LINE), True
            yield f"{OVERLONG}\n" if overlong else line


class _Delimited(Table):
    def __init__(self, file: File, is_heading: IsValue, is_value: IsValue) -> None:
        self.file, self._is_value = file, is_value
        start = list(islice(_lines(file), 2 * SAMPLE_ROWS))
        if sum("\0" in line for line in start) > len(start) / 2:
            raise ValueError(f"it {NOT_UTF8}")
        self._layout = find_layout(start, is_heading, is_value, suffix(file.name) == "txt")
        header = [cell.strip() for cell in self._layout.header] or [""] * self._layout.width
        self.columns = [
            name if name and name not in header[:index] else f"column_{index + 1}"
            for index, name in enumerate(header)
        ]

    def _rows(self, columns: Collection[str], mend: Mend | None) -> Iterator[TableRow]:
        delimiter, header, width, first_line = self._layout
        for line, cells in split_rows(_lines(self.file), delimiter, self._is_value):
            if line < first_line or cells == header:
                continue
            if len(cells) > width:
                mended = [delimiter.join(cells)] if width == 1 else mend and mend(cells, delimiter)
                cells = mended or cells
            if cells[0].startswith(OVERLONG):
                yield TableRow(line, {}, OVERLONG)
            elif len(cells) > width:
                yield TableRow(line, {}, f"it has {len(cells)} cells, not {width}; quote the text")
            elif not all(map(is_text, cells)):
                yield TableRow(line, {}, f"it {NOT_UTF8}")
            else:
                cells += [""] * (width - len(cells))
                yield TableRow(line, dict(zip(self.columns, map(str.strip, cells), strict=True)))


class _Json(Table):
    """A list of objects, one object a line, or one object of columns."""

    def __init__(self, file: File) -> None:
        self.file = file
        start = islice(self._rows((), None), SAMPLE_ROWS)
        self.columns = list(dict.fromkeys(name for row in start for name in row.cells))

    def _rows(self, columns: Collection[str], mend: Mend | None) -> Iterator[TableRow]:
        for line, value in self._values():
            if isinstance(value, dict):
                yield TableRow(line, dict.fromkeys(columns) | value)
            else:
                fault = value if isinstance(value, ValueError) else "it is not a JSON object"
                yield TableRow(line, {}, str(fault))

    def _values(self) -> Iterator[tuple[int, object]]:
        with open_text(self.file) as text:
            start = text.read(LONGEST_LINE).lstrip()
        if start.startswith("[") and (
            suffix(self.file.name) == "json" or re.match(r"\[\s*\{", start)
        ):
            with open_bytes(self.file) as raw:
                raw.seek(raw.read(LONGEST_LINE).index(b"["))
                yield from enumerate(ijson.items(raw, "item", use_float=True), 1)
        elif suffix(self.file.name) != "json" or re.match(r"\{.*\}\s*\n\s*\{", start):
            lines = enumerate(_lines(self.file), 1)
            yield from ((number, _parse(line)) for number, line in lines if line.strip())
        else:
            with open_text(self.file) as text:
                yield from enumerate(_transpose(json.load(text)), 1)


def _parse(line: str) -> object:
    try:
        if line.startswith(OVERLONG) or not is_text(line):
            return ValueError(OVERLONG if is_text(line) else f"it {NOT_UTF8}")
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return ValueError(error)


def _transpose(document: object) -> Sequence[object]:
    """The rows of `{"url": [...]}` or `{"url": {"0": ...}}`, which is how pandas saves a table."""
    if not isinstance(document, dict) or not all(
        isinstance(c, list | dict) for c in document.values()
    ):
        return [document]
    columns = [
        column.values() if isinstance(column, dict) else column for column in document.values()
    ]
    return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]


class _Parquet(Table):
    def __init__(self, file: File) -> None:
        self.file = file
        with open_bytes(file) as raw:
            self.types = {field.name: field.type for field in pq.read_schema(raw)}
        self.columns = list(self.types)

    def _rows(self, columns: Collection[str], mend: Mend | None) -> Iterator[TableRow]:
        with open_bytes(self.file) as raw:
            parquet = pq.ParquetFile(raw, buffer_size=1 << 20)
            batches = parquet.iter_batches(4096, columns=list(columns), use_threads=False)
            for number, cells in enumerate(
                (row for batch in batches for row in batch.to_pylist()), 1
            ):
                yield TableRow(number, cells)
