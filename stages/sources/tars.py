"""Existing tars: WebDataset shards, or a tar for each class."""

import base64
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from cluster.listing import File
from stages.events import Progress
from stages.sources.entry import Entry
from stages.sources.files import is_compressed, stem, suffix
from stages.sources.sidecars import with_sidecars
from stages.sources.source import Source
from stages.sources.tar_scan import Member, scan_path, scan_tar
from stages.stage import Context


class Tars(Source):
    def entries(self, context: Context) -> Iterator[Entry]:
        storage = context.storage
        scanned = storage.sizes("scans")
        if new := [file for file in self.files if scan_path(file, "json") not in scanned]:
            for done, _ in enumerate(context.cluster.map(partial(scan_tar, storage), new), 1):
                context.log(Progress(done, len(new), f"listed {done:,} of {len(new):,} tars"))
        for file in self.files:
            scan = json.loads(storage.read(scan_path(file, "json")))
            url = storage.url(scan_path(file, "tar")) if is_compressed(file) else file.url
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
            # a.v1.png has a.v1.txt, or else, as WebDataset reads names, a.txt.
            short = _webdataset_key(name)
            owner = short if len(group) == 1 and short in groups else name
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
