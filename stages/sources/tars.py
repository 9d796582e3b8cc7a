"""Existing tars: WebDataset shards, or a tar for each class."""

import base64
import json
import posixpath
from collections.abc import Iterator
from functools import partial

from cluster.listing import File
from stages.events import Progress
from stages.shards.blocklist import Blocklist
from stages.sources.entry import Entry
from stages.sources.files import is_compressed, stem
from stages.sources.sidecars import with_sidecars
from stages.sources.source import Source
from stages.sources.tar_scan import Member, samples_of, scan_path, scan_tar
from stages.stage import Context


class Tars(Source):
    def entries(self, context: Context) -> Iterator[Entry]:
        storage = context.storage
        scanned = storage.sizes("scans")
        if new := [file for file in self.files if scan_path(file, "json") not in scanned]:
            scanner = partial(scan_tar, storage, Blocklist.read(storage))
            for done, _ in enumerate(context.cluster.map(scanner, new), 1):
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
        for name, image, sidecars in samples_of(members):
            source = f"{file.name}/{name}"
            if not image:
                yield Entry(source, reason="missing_file", detail="it has no image")
                continue
            entry = Entry(source, (), "", url, image["offset"], image["size"], image["content"])
            texts = {ending: base64.b64decode(own["data"]) for ending, own in sidecars.items()}
            yield with_sidecars(entry, texts, self.wanted)


def _class_of(tar: File, entry: Entry) -> str:
    """The folder that holds the member, or else the tar's name."""
    folder = posixpath.basename(posixpath.dirname(entry.source.removeprefix(tar.name)))
    return folder if folder not in ("", "images") else stem(posixpath.basename(tar.name))
