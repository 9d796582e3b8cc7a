"""Writes one shard as img2dataset does."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from cluster.storage import Storage
from stages.batching import batched
from stages.download.options import DownloadOptions
from stages.shards.tar import TarWriter

Fields = dict[str, Any]
OUTPUT_NAME = re.compile(r"(\d+)(\.tar|\.parquet|_stats\.json)?")
SIZES = ("width", "height", "original_width", "original_height")


def stats_path(name: str) -> str:
    return f"{name}_stats.json"


def write_shard(
    storage: Storage,
    name: str,
    options: DownloadOptions,
    copied: pa.Schema,
    samples: Iterable[tuple[Fields, bytes | None]],
) -> None:
    """`copied` describes the columns that come from the list. Each file appears only when whole."""
    schema, layout = _schema(options, copied), options.output_format
    stale = set(storage.sizes(name))
    with ExitStack() as files:
        if layout != "dummy":
            draft = files.enter_context(storage.writing(f"{name}.parquet"))
            parquet = files.enter_context(pq.ParquetWriter(draft.file, schema))
        if layout == "webdataset":
            tar = TarWriter(files.enter_context(storage.writing(f"{name}.tar")).file)
            files.callback(tar.close)

        def stored(fields: Fields, image: bytes | None) -> Fields:
            if layout == "parquet":
                return fields | {options.encode_format: image}
            for member, data in _members(options, fields, image) if image else ():
                if layout == "webdataset":
                    tar.add(member, data)
                elif layout == "files":
                    stale.discard(storage.write(f"{name}/{member}", data).path)
            return fields

        for rows in batched((stored(*sample) for sample in samples), 1000):
            if layout != "dummy":
                parquet.write_table(pa.Table.from_pylist(rows, schema))
    for path in stale:
        storage.remove(path)


def _schema(options: DownloadOptions, copied: pa.Schema) -> pa.Schema:
    types = dict(zip(copied.names, copied.types, strict=True))
    types |= dict.fromkeys(("key", "status", "error_message"), pa.string())
    types |= dict.fromkeys(SIZES, pa.int32())
    if options.extract_exif:
        types["exif"] = pa.string()
    if options.compute_hash:
        types[options.compute_hash] = pa.string()
    if options.output_format == "parquet":
        types[options.encode_format] = pa.binary()
    return pa.schema(types)


def _members(options: DownloadOptions, fields: Fields, image: bytes) -> Sequence[tuple[str, bytes]]:
    described = to_json(fields, indent=4, bytes_mode="base64", inf_nan_mode="null", fallback=str)
    members = {options.encode_format: image, "json": described}
    if options.caption_col:
        members["txt"] = str(fields["caption"] or "").encode()
    return [(f"{fields['key']}.{ending}", members[ending]) for ending in sorted(members)]


def read_stats(storage: Storage, name: str) -> Fields | None:
    try:
        return json.loads(storage.read(stats_path(name)))
    except (FileNotFoundError, ValueError):
        return None
