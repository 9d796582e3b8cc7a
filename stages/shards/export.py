"""Copies a dataset into even, self-contained shards that say what its index says."""

import json

import pyarrow as pa

from cluster.storage import Storage
from stages.batching import batched
from stages.shards.dataset import Dataset
from stages.shards.index import Row, to_parquet, to_table
from stages.shards.tar import TarWriter, own_columns

# In a folder of its own, where readers of `*.parquet` do not take it for a shard.
REJECTED = "rejected/inputs.parquet"


def export_dataset(dataset: Dataset, target: Storage, shard_size: int) -> list[str]:
    """Returns the names of the files written."""
    sizes: dict[str, int] = {}
    names = []
    for number, rows in enumerate(batched(dataset.rows(), shard_size)):
        tar_name, index_name = f"{number:05}.tar", f"{number:05}.parquet"
        with target.writing(tar_name) as draft:
            tar = TarWriter(draft.file)
            moved = [
                row._replace(tar=tar_name, offset=tar.add_sample(row, image))
                for row, image in zip(rows, dataset.images(rows), strict=True)
            ]
            tar.close()
        target.write(index_name, to_parquet(_with_own_columns(moved)))
        sizes[tar_name] = len(rows)
        names += [tar_name, index_name]
    target.remove(REJECTED)
    if not dataset.split and dataset.output.metrics.get("rejected"):
        rejected = to_table([row for row in dataset.all_rows() if row.reason])
        names.append(target.write(REJECTED, to_parquet(rejected)).path)
    return [*names, target.write("sizes.json", json.dumps(sizes, indent=1).encode()).path]


def _with_own_columns(rows: list[Row]) -> pa.Table:
    table = to_table(rows)
    own = [own_columns(row, taken=Row._fields) for row in rows]
    for name in dict.fromkeys(name for columns in own for name in columns):
        values = [columns.get(name) for columns in own]
        try:
            column = pa.array(values)
        except (pa.ArrowException, OverflowError):  # JSON sources can mix types in a column.
            column = pa.array([json.dumps(value) for value in values])
        table = table.append_column(name, column)
    return table
