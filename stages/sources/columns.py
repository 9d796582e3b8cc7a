"""Finds the columns of a table that hold the image and its text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from cluster.listing import File
from cluster.storage import is_web_address
from stages.errors import SettingsError
from stages.sources.entry import Wanted
from stages.sources.files import IMAGE_SUFFIXES, suffix
from stages.sources.tables import Table, TableRow, open_table, plain_name

IMAGE_NAMES = ("imageurl", "imgurl", "imagepath", "image", "img", "filepath", "filename", "path")
VAGUE_IMAGE_NAMES = ("url", "file", "src", "link")
TEXT_NAMES = {
    "caption": ("caption", "text", "alttext", "alt", "description", "sentence", "prompt", "title"),
    "label": ("label", "labelname", "classname", "class", "classe", "category", "categorie", "tag"),
}


def names_an_image(cell: object) -> bool:
    text = cell.strip() if isinstance(cell, str) else ""
    return is_web_address(text) or suffix(text) in IMAGE_SUFFIXES


@dataclass(frozen=True)
class ImageTable:
    table: Table
    image: str
    texts: list[str]
    kept: dict[str, str]
    """The table's name for each column that the user keeps."""
    examples: list[str]
    """The first few cells of the image column."""

    @classmethod
    def open(cls, file: File, wanted: Wanted) -> Self:
        named = [wanted.image_column or "", *(wanted.text_columns or ()), *wanted.keep_columns]
        usual = [*IMAGE_NAMES, *VAGUE_IMAGE_NAMES, *TEXT_NAMES[wanted.text]]
        table = open_table(file, [*filter(None, named), *usual], names_an_image)
        sample = table.sample()
        if not sample and not next(table.rows(table.columns), None):
            raise SettingsError(f"{file.name} has no rows.", "source")
        kept = {name: table.column(name, "keep_columns") for name in wanted.keep_columns}
        if wanted.image_column:
            image = table.column(wanted.image_column, "image_column")
        else:
            image = _find_image_column(table, sample)
        texts = [table.column(name, f"{wanted.text}_column") for name in wanted.text_columns or ()]
        if not texts and wanted.text_columns is not None:
            texts = _find_text_columns(table, wanted.text, image, list(kept.values()))
        return cls(table, image, texts, kept, [str(row[image]) for row in sample if row[image]])

    @property
    def lists_web_addresses(self) -> bool:
        return sum(map(is_web_address, self.examples)) > len(self.examples) / 2

    def rows(self) -> Iterator[TableRow]:
        return self.table.rows({self.image, *self.texts, *self.kept.values()}, self._mend)

    def _mend(self, cells: list[str], delimiter: str) -> list[str] | None:
        """Rejoins a URL, or the only text, that an unquoted delimiter has cut."""
        width, place = len(self.table.columns), self.table.columns.index(self.image)
        if width == 2 and place == 1:
            starts = (index for index, cell in enumerate(cells) if is_web_address(cell.strip()))
            start = next(starts, len(cells) - 1) or 1
            return [delimiter.join(cells[:start]), delimiter.join(cells[start:])]
        cells = list(cells)
        while len(cells) > width and _goes_on(
            cells[place], cells[place + 1 : 1 - width + place or None]
        ):
            cells[place : place + 2] = [delimiter.join(cells[place : place + 2])]
        if width == 2:
            return [cells[0], delimiter.join(cells[1:])]
        return cells if len(cells) == width else None


def _goes_on(address: str, spare: Sequence[str]) -> bool:
    """Whether the next cell is more of the address. A plain word is taken for text."""
    if not is_web_address(address.strip()) or suffix(address.strip()) in IMAGE_SUFFIXES:
        return False
    unbroken = list(takewhile(re.compile(r"\S+").fullmatch, spare))
    return any(re.search(r"[\d_=/]|\.\w", cell) for cell in unbroken)


def _find_image_column(table: Table, sample: Sequence[dict[str, Any]]) -> str:
    likely = [
        column
        for column in table.columns
        if sum(names_an_image(row[column]) for row in sample) > len(sample) / 2
    ]
    for columns in (likely, table.columns):
        for names in (IMAGE_NAMES, VAGUE_IMAGE_NAMES):
            if len(found := [column for column in columns if plain_name(column) in names]) == 1:
                return found[0]
        linked = [column for column in likely if is_web_address(str(sample[0][column]))]
        if len(likely) == 1 or (len(linked) == 1 and likely == ["column_1", "column_2"]):
            return (linked or likely)[0]
        if likely:
            break
    fault = f"several columns of images ({', '.join(likely)})" if likely else "no column of images"
    raise SettingsError(f"{table} has {fault}; name one with image_column.", "source")


def _find_text_columns(table: Table, text: str, image: str, kept: Sequence[str]) -> list[str]:
    others = [column for column in table.columns if column != image]
    for name in TEXT_NAMES[text]:
        pattern = re.compile(rf"{name}(s|\d+)?")
        if found := [column for column in others if pattern.fullmatch(plain_name(column))]:
            return found
    unclaimed = [column for column in others if column not in kept]
    if unclaimed in (["column_1"], ["column_2"]) or (not unclaimed and text == "caption"):
        return unclaimed
    raise SettingsError(f"{table} has no {text} column; name one with {text}_column.", "source")
