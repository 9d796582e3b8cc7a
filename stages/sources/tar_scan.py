"""Lists a tar's members, with a hash of each image."""

import base64
import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from gzip import BadGzipFile
from typing import Any

from cluster.listing import File, is_hidden
from cluster.storage import Storage
from stages.hashing import content_of, digest
from stages.shards.tar import TarWriter
from stages.sources.entry import LARGEST_IMAGE
from stages.sources.files import IMAGE_SUFFIXES, is_compressed, open_bytes, suffix
from stages.sources.sidecars import LARGEST_SIDECAR, SIDECAR_SUFFIXES

Member = dict[str, Any]


def scan_path(file: File, ending: str) -> str:
    return f"scans/{digest([file.content, is_compressed(file)])}.{ending}"


def scan_tar(storage: Storage, file: File) -> None:
    """Lists a tar once for all runs. A compressed one is unpacked, to allow random access."""
    members: list[Member] = []
    with ExitStack() as stack:
        unpack = None
        if is_compressed(file):
            draft = stack.enter_context(storage.writing(scan_path(file, "tar")))
            unpacked = TarWriter(draft.file)
            stack.callback(unpacked.close)
            unpack = partial(unpacked.add, "image")
        try:
            members.extend(_members(file, unpack))
            damage = ""
        except (tarfile.TarError, EOFError, BadGzipFile, zlib.error) as error:
            damage = f"{error}, after {len(members):,} files"
    storage.write(
        scan_path(file, "json"), json.dumps({"members": members, "damage": damage}).encode()
    )


def _members(file: File, unpack: Callable[[bytes], int] | None) -> Iterator[Member]:
    with open_bytes(file) as raw, tarfile.open(fileobj=raw, mode="r:", ignore_zeros=True) as tar:
        end = 0
        while info := tar.next():
            end = info.offset_data + info.size
            name = posixpath.normpath(info.name).encode(errors="backslashreplace").decode()
            is_image = suffix(name) in IMAGE_SUFFIXES and info.size <= LARGEST_IMAGE
            is_sidecar = suffix(name) in SIDECAR_SUFFIXES and info.size <= LARGEST_SIDECAR
            if not info.isfile() or is_hidden(name) or not (is_image or is_sidecar):
                continue
            content = tar.extractfile(info)
            assert content
            data = content.read()
            if is_sidecar:
                yield {"name": name, "data": base64.b64encode(data).decode()}
            else:
                offset = unpack(data) if unpack else info.offset_data
                yield {
                    "name": name,
                    "offset": offset,
                    "size": len(data),
                    "content": content_of(data),
                }
        if raw.tell() < end + tarfile.BLOCKSIZE:
            raise EOFError("the tar is cut off")
