"""Tables that name an image in each row, by path or by URL."""

import ast
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cluster.listing import File, look_up
from cluster.storage import is_local, is_web_address
from stages.sources.columns import ImageTable
from stages.sources.entry import Entry, as_columns, as_texts
from stages.sources.files import IMAGE_SUFFIXES, is_text, suffix
from stages.sources.source import Source
from stages.stage import Context

YES, NO = {"1", "1.0", "true"}, {"0", "0.0", "false"}


class Tables(Source):
    """Images among `files` are those beside the tables, which ought to name each of them."""

    @property
    def _tables(self) -> list[File]:
        return [file for file in self.files if suffix(file.name) not in IMAGE_SUFFIXES]

    def has_texts(self) -> bool:
        return bool(ImageTable.open(self._tables[0], self.wanted).texts)

    def named_images(self) -> list[File]:
        tables = (ImageTable.open(file, self.wanted) for file in self._tables)
        # A list of URLs can be huge, and is not read until it is needed.
        entries = (
            e for table in tables if not table.lists_web_addresses for e in self._read(table)
        )
        return look_up({entry.source: entry.url for entry in entries if _is_file(entry)})

    def entries(self, context: Context) -> Iterator[Entry]:
        images = {file.name: file for file in context.files["images"]}
        for file in self._tables:
            for entry in self._read(ImageTable.open(file, self.wanted)):
                yield entry.at(images[entry.source]) if _is_file(entry) else entry
        named = {file.url for file in images.values()}
        for file in self.files if named else ():
            if suffix(file.name) in IMAGE_SUFFIXES and file.url not in named:
                yield Entry(file.name, reason=f"no_{self.wanted.text}", detail="no table names it")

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
            texts = self._texts(cells, images.texts)
            kept = as_columns({name: cells[column] for name, column in images.kept.items()})
            if is_web_address(image):
                yield Entry(image, texts, kept, image)
            elif place := paths and paths.resolve(image):
                yield Entry(place[0], texts, kept, place[1])
            else:
                yield Entry(image, reason="bad_url", detail=f"line {line} of {file.name}")

    def _texts(self, cells: dict[str, Any], columns: list[str]) -> list[str]:
        if self.wanted.text == "caption":
            return [text for column in columns for text in as_texts(_unprinted(cells[column]))]
        marks = [str(cells[column]).lower() for column in columns]
        if len(columns) > 1 and set(marks) <= YES | NO:  # A column for each class.
            return [column for column, mark in zip(columns, marks, strict=True) if mark in YES]
        return [text for column in columns for text in as_texts(cells[column])]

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


def _unprinted(cell: object) -> object:
    """pandas saves a list of captions as Python prints it."""
    if isinstance(cell, str) and cell.startswith(("['", '["')) and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(cell)
    return cell


def _is_file(entry: Entry) -> bool:
    return not entry.reason and not is_web_address(entry.url)
