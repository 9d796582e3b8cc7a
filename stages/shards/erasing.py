"""Takes blocked samples out of stored files. New indexes get new names; records change last."""

import posixpath
import re
import shutil
from collections.abc import Container, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from cluster.storage import Storage, Stored, open_file, unique_name
from stages.output import Output, overwrite
from stages.shards.blocklist import FORGOTTEN, MARKED_COLUMNS, Blocklist
from stages.shards.index import Row, completed, from_parquet, to_parquet, to_rows, to_table
from stages.shards.memo import folder_of
from stages.shards.pool import Receipt
from stages.shards.summary import Part, summarise
from stages.shards.tar import BLOCK, TarWriter
from stages.shards.writer import write_part


def erase_from_shard(
    storage: Storage, path: str, receipt: Receipt, blocklist: Blocklist, damaged: Container[Stored]
) -> Stored:
    """Returns the tar as it is now. It keeps its name and size, so all other offsets hold."""
    if receipt.index in damaged:  # Nothing can say what the tar holds.
        storage.remove(path)
        return receipt.tar
    if not _holds_any(storage, receipt.index, blocklist):
        return receipt.tar
    rows, tar = receipt.rows(storage), receipt.tar
    blocked = [row for row in rows if row.tar and blocklist.blocks(row)]
    _erase_memos(storage, tar.path, blocked)
    if tar in damaged:
        storage.remove(tar.path)
    elif blocked:
        tar = _blank(storage, tar, [row.offset for row in rows if row.tar], blocked)
    left = to_parquet(to_table(list(map(blocklist.applied, rows))))
    index = storage.write(f"{posixpath.dirname(path)}/{unique_name()}.parquet", left)
    overwrite(storage, path, receipt.model_copy(update={"tar": tar, "index": index}))
    return tar


def erase_from_dataset(
    storage: Storage, output: Output, blocklist: Blocklist, tars: Mapping[str, Stored], place: int
) -> Output:
    """Its digests change if it kept such a sample, so that what was made from it is made again."""
    own_tars = {tar.path: tars.get(tar.path, tar) for tar in output.tars}
    if storage.damaged(output.files):
        storage.remove_all(file.path for file in (*output.files, *output.tables))
        return output
    holding = {file for file in output.files if _holds_any(storage, file, blocklist)}
    if not holding:
        return output.with_fields(tars=list(own_tars.values()))
    # The next run writes them again, from the answers that are left.
    storage.remove_all(table.path for table in output.tables)
    parts = []
    for file in output.files:
        table = completed(from_parquet(storage.read(file.path)))
        if file in holding:
            rows = [
                blocklist.applied(row, "" if row.reason else str(place)) for row in to_rows(table)
            ]
            name = re.sub(r"(\.\w{16})?\.parquet$", f".{unique_name()}.parquet", file.path)
            parts.append(write_part(storage, name, to_table(rows)))
        else:
            parts.append(Part.of(table, file))
    amended = summarise(parts, own_tars, filter(None, output.subsets))
    others = {name: x for name, x in output.metrics.items() if not name.startswith("rejected/")}
    kept = {"tables": output.tables, "stored_with": output.stored_with}
    return amended.with_fields(metrics=others | amended.metrics, **kept)


def _holds_any(storage: Storage, index: Stored, blocklist: Blocklist) -> bool:
    rows = to_rows(from_parquet(storage.read(index.path), MARKED_COLUMNS))
    return any(row.reason != FORGOTTEN and blocklist.blocks(row) for row in rows)


def _blank(storage: Storage, tar: Stored, offsets: Sequence[int], rows: Sequence[Row]) -> Stored:
    """A sample's members become one that holds zeros, with a name that WebDataset skips."""
    with open_file(storage.url(tar.path)) as old, storage.writing(tar.path) as draft:
        shutil.copyfileobj(old, draft.file)
        for row in rows:
            following = min((own for own in offsets if own > row.offset), default=tar.size - BLOCK)
            draft.file.seek(row.offset - BLOCK)
            TarWriter(draft.file).add("__forgotten__", bytes(following - BLOCK - row.offset))
    return draft.stored


def _erase_memos(storage: Storage, tar: str, rows: Sequence[Row]) -> None:
    hashes = pa.array([row.sha256 for row in rows], pa.string())
    for path in filter(lambda path: path.endswith(".parquet"), storage.walk(folder_of(tar))):
        table = from_parquet(storage.read(path))
        others = table.filter(
            pc.invert(pc.is_in(pc.utf8_slice_codeunits(table["about"], 0, 64), hashes))
        )
        if len(others) < len(table):
            storage.write(path, to_parquet(others))
