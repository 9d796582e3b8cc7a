"""Answers as tables."""

import io
from collections.abc import Sequence

import pyarrow as pa

from stages.predict.question import Answer
from stages.shards.index import to_parquet
from stages.spreadsheets import CsvWriter

REGION = {
    "text": pa.string(),
    "box": pa.list_(pa.int64()),
    "label": pa.string(),
    "score": pa.float32(),
}
ANSWERS = pa.struct(
    {
        "caption": pa.string(),
        "label": pa.string(),
        "score": pa.float32(),
        "embedding": pa.list_(pa.float32()),
        "regions": pa.list_(pa.struct(REGION)),
        "error": pa.string(),
    }
)
SCHEMA = pa.schema([("source", pa.string()), ("page", pa.int64()), *ANSWERS])


def table_of(answers: Sequence[Answer]) -> pa.Table:
    """Without the columns that the task does not give."""
    table = pa.Table.from_pylist(list(map(vars, answers)), SCHEMA)
    return table.select(
        [n for n in SCHEMA.names if n == "error" or table[n].null_count < len(table)]
    )


def encoded(table: pa.Table, format: str) -> bytes:
    if format == "parquet":
        return to_parquet(table)
    CsvWriter(buffer := io.BytesIO(), table.schema.names).write(map(dict.values, table.to_pylist()))
    return buffer.getvalue()
