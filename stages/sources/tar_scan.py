"""Lists a tar's members, with a hash of each image."""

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
from stages.hashing import content_of, digest
from stages.shards.blocklist import Blocklist
from stages.shards.tar import TarWriter
from stages.sources.entry import LARGEST_IMAGE
from stages.sources.files import IMAGE_SUFFIXES, is_compressed, open_bytes, stem, suffix
from stages.sources.sidecars import LARGEST_SIDECAR, SIDECAR_SUFFIXES

Member = dict[str, Any]


def scan_path(file: File, ending: str) -> str:
    return f"scans/{digest([file.content, is_compressed(file)])}.{ending}"


def scan_tar(storage: Storage, blocklist: Blocklist, file: File) -> None:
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
            members.extend(_members(file, blocklist, unpack))
            damage = ""
        except (tarfile.TarError, EOFError, BadGzipFile, zlib.error) as error:
            damage = f"{error}, after {len(members):,} files"
    for _, image, sidecars in samples_of(members):
        for sidecar in (
            sidecars.values() if image and blocklist.blocks_file(image["content"]) else ()
        ):
            sidecar["data"] = ""
    storage.write(
        scan_path(file, "json"), json.dumps({"members": members, "damage": damage}).encode()
    )


def samples_of(members: list[Member]) -> Iterator[tuple[str, Member | None, dict[str, Member]]]:
    """Each sample's name, its image if it has one, and its other members by suffix."""
    # By name rather than by position, so that members may come in any order. The nth image
    # of a repeated name gets the nth caption.
    groups: defaultdict[str, defaultdict[str, list[Member]]]
    groups = defaultdict(lambda: defaultdict(list))
    for member in members:
        ending = suffix(member["name"])
        groups[stem(member["name"])]["image" if "content" in member else ending].append(member)
    paired = set()
    for name, group in groups.items():
        # a.v1.png has a.v1.txt, or else, as WebDataset reads names, a.txt.
        short = _webdataset_key(name)
        owner = short if len(group) == 1 and short in groups else name
        for number, image in enumerate(group.get("image", [])):
            paired.add(owner)
            sidecars = {
                ending: found[min(number, len(found) - 1)]
                for ending, found in groups[owner].items()
                if ending != "image"
            }
            yield image["name"] + (f"#{number + 1}" if number else ""), image, sidecars
    for name in groups.keys() - paired:
        if "image" not in groups[name]:
            yield name, None, {}


def _webdataset_key(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _members(
    file: File, blocklist: Blocklist, unpack: Callable[[bytes], int] | None
) -> Iterator[Member]:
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
                hashed = content_of(data)
                stored = b"" if blocklist.blocks_file(hashed) else data
                offset = unpack(stored) if unpack else info.offset_data
                yield {"name": name, "offset": offset, "size": len(stored), "content": hashed}
        if raw.tell() < end + tarfile.BLOCKSIZE:
            raise EOFError("the tar is cut off")
