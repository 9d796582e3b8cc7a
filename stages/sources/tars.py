"""Existing tars: WebDataset shards, or a tar for each class."""

import base64
import json
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from gzip import BadGzipFile
from typing import Any

from cluster.listing import File, is_hidden
from cluster.storage import Storage
from stages.events import Progress
from stages.hashing import content_of, digest
from stages.shards.tar import TarWriter
from stages.sources.entry import LARGEST_IMAGE, Entry
from stages.sources.files import IMAGE_SUFFIXES, is_compressed, open_bytes, stem, suffix
from stages.sources.sidecars import LARGEST_SIDECAR, SIDECAR_SUFFIXES, with_sidecars
from stages.sources.source import Source
from stages.stage import Context

Member = dict[str, Any]


class Tars(Source):
    def entries(self, context: Context) -> Iterator[Entry]:
        storage = context.storage
        scanned = storage.sizes("scans")
        if new := [file for file in self.files if _scan_path(file, "json") not in scanned]:
            for done, _ in enumerate(context.cluster.map(partial(_scan, storage), new), 1):
                context.log(Progress(done, len(new), f"listed {done:,} of {len(new):,} tars"))
        for file in self.files:
            scan = json.loads(storage.read(_scan_path(file, "json")))
            url = storage.url(_scan_path(file, "tar")) if is_compressed(file) else file.url
            entries = list(self._samples(file, url, scan["members"]))
            described = self.wanted.text_columns or any(entry.texts for entry in entries)
            if self.wanted.text == "label" and not described:
                entries = [entry._replace(texts=[_class_of(file, entry)]) for entry in entries]
            yield from entries
            if scan["damage"]:
                yield Entry(file.name, reason="truncated_tar", detail=scan["damage"])

    def _samples(self, file: File, url: str, members: list[Member]) -> Iterator[Entry]:
        # By name rather than by position, so that members may come in any order. The nth image
        # of a repeated name gets the nth caption.
        groups: defaultdict[str, defaultdict[str, list[Member]]]
        groups = defaultdict(lambda: defaultdict(list))
        for member in members:
            ending = suffix(member["name"])
            groups[stem(member["name"])]["image" if "content" in member else ending].append(member)
        paired = set()
        for name, group in groups.items():
            owner = (
                name
                if len(group) > 1 or _webdataset_key(name) not in groups
                else _webdataset_key(name)
            )
            for number, image in enumerate(group.get("image", [])):
                paired.add(owner)
                source = f"{file.name}/{image['name']}" + (f"#{number + 1}" if number else "")
                entry = Entry(source, (), "", url, image["offset"], image["size"], image["content"])
                sidecars = {
                    ending: base64.b64decode(found[min(number, len(found) - 1)]["data"])
                    for ending, found in groups[owner].items()
                    if ending != "image"
                }
                yield with_sidecars(entry, sidecars, self.wanted)
        for name in groups.keys() - paired:
            if "image" not in groups[name]:
                yield Entry(f"{file.name}/{name}", reason="missing_file", detail="it has no image")


def _webdataset_key(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _class_of(tar: File, entry: Entry) -> str:
    """The folder that holds the member, or else the tar's name."""
    folder = posixpath.basename(posixpath.dirname(entry.source.removeprefix(tar.name)))
    return folder if folder not in ("", "images") else stem(posixpath.basename(tar.name))


def _scan_path(file: File, ending: str) -> str:
    return f"scans/{digest([file.content, is_compressed(file)])}.{ending}"


def _scan(storage: Storage, file: File) -> None:
    """Lists a tar once for all runs. A compressed one is unpacked, to allow random access."""
    members: list[Member] = []
    with ExitStack() as stack:
        unpack = None
        if is_compressed(file):
            draft = stack.enter_context(storage.writing(_scan_path(file, "tar")))
            unpacked = TarWriter(draft.file)
            stack.callback(unpacked.close)
            unpack = partial(unpacked.add, "image")
        try:
            members.extend(_members(file, unpack))
            damage = ""
        except (tarfile.TarError, EOFError, BadGzipFile, zlib.error) as error:
            damage = f"{error}, after {len(members):,} files"
    storage.write(
        _scan_path(file, "json"), json.dumps({"members": members, "damage": damage}).encode()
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
