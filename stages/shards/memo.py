"""What was worked out about stored images, kept by tar so that nothing is worked out twice."""

import posixpath
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from cluster.storage import Span, Storage, read_all, unique_name
from stages.shards.index import from_parquet, to_parquet

FOLDER = "memos"


def folder_of(tar: str) -> str:
    return f"{FOLDER}/{posixpath.basename(tar).removesuffix('.tar')}"


@dataclass(frozen=True)
class Memo:
    """Values by `tar` and `about`, a column that starts with the image's `sha256`."""

    storage: Storage
    kind: str
    """Names all that the values depend on."""
    value_type: pa.DataType
    about: str = "sha256"

    def look_up(self, table: pa.Table) -> pa.Array:
        """Null where nothing is known."""
        folders = (f"{folder_of(tar)}/{self.kind}" for tar in pc.unique(table["tar"]).to_pylist())
        paths = [path for folder in folders for path in self.storage.sizes(folder)]
        spans = [Span(self.storage.url(path)) for path in paths if path.endswith(".parquet")]
        if not spans:
            return pa.nulls(len(table), self.value_type)
        known = pa.concat_tables(map(from_parquet, read_all(spans)))
        return known["value"].take(pc.index_in(table[self.about], known["about"])).combine_chunks()

    def unknown(self, table: pa.Table) -> pa.Table:
        """In the order in which the images are stored."""
        order = [("tar", "ascending"), ("offset", "ascending")]
        return table.filter(self.look_up(table).is_null()).sort_by(order)

    def add(self, table: pa.Table, values: pa.Array) -> None:
        found = pa.table({"about": table[self.about], "value": values.cast(self.value_type)})
        for tar in pc.unique(table["tar"]).to_pylist():
            own = to_parquet(found.filter(pc.equal(table["tar"], tar)))
            self.storage.write(f"{folder_of(tar)}/{self.kind}/{unique_name()}.parquet", own)
