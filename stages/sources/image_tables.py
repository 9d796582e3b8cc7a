"""Tables that name an image in each row, by path or by URL."""

import posixpath
from collections.abc import Iterator

from cluster.listing import File, look_up
from cluster.storage import is_local
from stages.sources.columns import ImageTable
from stages.sources.entry import Entry, as_columns, as_texts
from stages.sources.files import is_text, is_web_address
from stages.sources.source import Source
from stages.stage import Context


class Tables(Source):
    def has_texts(self) -> bool:
        return bool(ImageTable.open(self.files[0], self.wanted).texts)

    def named_images(self) -> list[File]:
        tables = (ImageTable.open(file, self.wanted) for file in self.files)
        # A list of URLs can be huge, and is not read until it is needed.
        entries = (
            e for table in tables if not table.lists_web_addresses for e in self._read(table)
        )
        return look_up({entry.source: entry.url for entry in entries if _is_file(entry)})

    def entries(self, context: Context) -> Iterator[Entry]:
        images = {file.name: file for file in context.files["images"]}
        for file in self.files:
            for entry in self._read(ImageTable.open(file, self.wanted)):
                yield entry.at(images[entry.source]) if _is_file(entry) else entry

    def _read(self, images: ImageTable) -> Iterator[Entry]:
        file = images.table.file
        # A list from the web must not be able to name a local file.
        paths = None if images.lists_web_addresses else self._paths(images)
        for line, cells, error in images.rows():
            image = "" if error else "".join(as_texts(cells[images.image])[:1])
            if not image or not is_text(image):
                detail = error or f"it has no usable {images.image}"
                yield Entry(f"{file.name}:{line}", reason="unreadable_row", detail=detail)
                continue
            texts = [text for column in images.texts for text in as_texts(cells[column])]
            kept = as_columns({name: cells[column] for name, column in images.kept.items()})
            if is_web_address(image):
                yield Entry(image, texts, kept, image)
            elif place := paths and paths.resolve(image):
                yield Entry(place[0], texts, kept, place[1])
            else:
                yield Entry(image, reason="bad_url", detail=f"line {line} of {file.name}")

    def _paths(self, images: ImageTable) -> "_Paths":
        file = images.table.file
        beside = posixpath.dirname(file.url)
        candidates = [beside, f"{beside}/images", f"{beside}/Images"]
        folder = self.image_folder(
            candidates, [name.replace("\\", "/") for name in images.examples]
        )
        return _Paths(folder, posixpath.dirname(file.name))


class _Paths:
    def __init__(self, folder: str, prefix: str) -> None:
        self.folder, self.prefix = folder, prefix

    def resolve(self, cell: str) -> tuple[str, str] | None:
        """A cell's name and URL, or None if a table may not name such a place."""
        path = cell.replace("\\", "/").removeprefix("file://").removeprefix(f"{self.folder}/")
        if not is_local(path):
            allowed = ("s3", self.folder.partition("://")[0])
            return (path, path) if path.partition("://")[0] in allowed else None
        path = posixpath.normpath(path)
        if posixpath.isabs(path):
            return (path, path) if is_local(self.folder) else None
        scheme, mark, folder = self.folder.rpartition("://")
        url = scheme + mark + posixpath.normpath(f"{folder}/{path}")
        return posixpath.join(self.prefix, path), url


def _is_file(entry: Entry) -> bool:
    return not entry.reason and not is_web_address(entry.url)
