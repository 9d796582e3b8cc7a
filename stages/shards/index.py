"""The index: one row for each input, kept or rejected."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from cluster.errors import Failure


class Row(NamedTuple):
    key: str
    source: str
    text: str = ""
    captions: Sequence[str] = ()
    original_captions: Sequence[str] = ()
    """As they were written, where normalising changed them."""
    labels: Sequence[str] = ()
    """As they were written."""
    classes: Sequence[str] = ()
    """The labels, normalised."""
    columns: str = ""
    """The user's own columns, as a JSON object."""
    split: str = ""
    page: int = 0
    """Of a document, counted from 1."""
    match_score: float | None = None
    """How well its best caption fits the image, if `curate` scored it."""
    copy_of: str = ""
    """The `sha256` of the best among its copies, if `curate` found any."""
    content: str = ""
    """Identifies the version of the source that the image was made from."""

    # From here on: what came of processing the image, which later datasets reuse.
    reason: str = ""
    """Why the input was rejected. Empty if it was kept."""
    detail: str = ""
    passing: bool = False
    policy: str = ""
    """Of a failure: a digest of the limits that it met. Other limits may fare better."""
    sha256: str = ""
    original_sha256: str = ""
    width: int = 0
    height: int = 0
    original_width: int = 0
    original_height: int = 0
    format: str = ""
    layout: str = ""
    """A page's words, lines and regions, as the JSON that `pages.py` describes."""
    tar: str = ""
    offset: int = 0
    size: int = 0

    @property
    def outcome(self) -> tuple[object, ...]:
        return self[OUTCOME_START:]

    def with_outcome(self, outcome: tuple[object, ...]) -> "Row":
        return Row._make(self[:OUTCOME_START] + outcome)


OUTCOME_START = Row._fields.index("reason")
_ARROW_TYPES = {
    str: pa.string(),
    int: pa.int64(),
    bool: pa.bool_(),
    float | None: pa.float64(),
    Sequence[str]: pa.list_(pa.string()),
}
SCHEMA = pa.schema({name: _ARROW_TYPES[kind] for name, kind in Row.__annotations__.items()})


def to_table(rows: Sequence[Row]) -> pa.Table:
    columns = list(zip(*rows, strict=True)) or [()] * len(SCHEMA)
    return pa.Table.from_pydict(dict(zip(SCHEMA.names, columns, strict=True)), SCHEMA)


def to_rows(table: pa.Table) -> list[Row]:
    columns = (column.to_pylist() for column in completed(table).columns)
    return list(map(Row._make, zip(*columns, strict=True)))


def completed(table: pa.Table) -> pa.Table:
    """With just the index's columns. One that the table lacks has its default."""
    present = table.schema.names
    columns = [
        table[name]
        if name in present
        else pa.repeat(pa.scalar(Row._field_defaults.get(name, ""), kind), len(table))
        for name, kind in zip(SCHEMA.names, SCHEMA.types, strict=True)
    ]
    return pa.table(columns, schema=SCHEMA)


def to_parquet(table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    # Dictionaries cost time on hashes and captions, and zstd finds the repeats anyway.
    pq.write_table(table, buffer, compression="zstd", use_dictionary=False, write_statistics=False)
    return buffer.getvalue()


def from_parquet(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)
    except (pa.ArrowInvalid, OSError) as error:
        raise Failure(
            f"A stored index is damaged; `verify --repair` rebuilds it: {error}"
        ) from None
