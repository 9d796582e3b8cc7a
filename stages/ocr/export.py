"""Pages for people and their tools: plain text, tables and the pictures of regions."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from operator import attrgetter

from PIL import Image

from cluster.storage import Storage
from stages.hashing import digest_of_text
from stages.shards.dataset import Dataset
from stages.shards.index import Row
from stages.shards.pages import Part, layout_of
from stages.shards.spill import Spill
from stages.spreadsheets import CsvWriter

BOX = ("x0", "y0", "x1", "y1")
TABLES = {
    "pages.csv": ("source", "page", "key", "split", "labels", "read_by", "rejected", "text"),
    "regions.csv": ("source", "page", "region", "label", "text", "confidence", *BOX, "crop"),
    "words.csv": ("source", "page", "region", "text", "confidence", *BOX),
}
LONGEST_NAME = 250


def export_pages(dataset: Dataset, target: Storage, crops: bool) -> list[str]:
    """Returns the names of the files written."""
    names = list(TABLES)
    with ExitStack() as files:
        writers = [
            CsvWriter(files.enter_context(target.writing(name)).file, columns)
            for name, columns in TABLES.items()
        ]
        for source, group in groupby(_by_document(dataset), attrgetter("source")):
            pages = list(group)
            for row in pages:
                cut = _write_crops(dataset, row, target) if crops and not row.reason else []
                for writer, lines in zip(writers, _lines(row, cut), strict=True):
                    writer.write(lines)
                names += cut
            if not all(row.reason for row in pages):
                whole = "\n\f".join(row.text for row in pages) + "\n"
                names.append(target.write(f"text/{_clipped(source)}.txt", whole.encode()).path)
    return names


def _clipped(source: str) -> str:
    """With room for an ending, within the longest name that a disk takes."""
    folder, slash, name = source.rpartition("/")
    if len(name.encode()) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME // 5]}-{digest_of_text(name)}"
    return folder + slash + name


def _by_document(dataset: Dataset) -> Iterator[Row]:
    with Spill() as spill:
        rows = (row for row in dataset.all_rows() if dataset.split in (None, row.split))
        spill.extend((f"{row.source}\1{row.page:09}", row) for row in rows)
        yield from (Row._make(row) for _, (row,) in spill.groups())


def _lines(row: Row, crops: Sequence[str]) -> list[list[tuple[object, ...]]]:
    """Of each table."""
    place, facts = (row.source, row.page or ""), (row.key, row.split, "; ".join(row.labels))
    if row.reason:
        return [[(*place, *facts, "", f"{row.reason}: {row.detail}".rstrip(": "), "")], [], []]
    layout = layout_of(row.layout)

    def cells(part: Part) -> tuple[object, ...]:
        return part["text"], part["confidence"], *part["box"]

    regions = list(enumerate(layout["regions"], 1))
    return [
        [(*place, *facts, layout["read_by"], "", row.text)],
        [
            (*place, number, region.get("label", ""), *cells(region), crop)
            for (number, region), crop in zip(regions, crops or [""] * len(regions), strict=True)
        ],
        [
            (*place, number, *cells(word))
            for number, region in regions
            for word in layout["words"][slice(*region["words"])]
        ],
    ]


def _write_crops(dataset: Dataset, row: Row, target: Storage) -> list[str]:
    (image,) = dataset.images([row])
    page, names = Image.open(io.BytesIO(image)), []
    for number, region in enumerate(layout_of(row.layout)["regions"], 1):
        left, top, right, bottom = region["box"]
        page.crop((left, top, right, bottom)).save(buffer := io.BytesIO(), "JPEG", quality=95)
        path = f"crops/{row.source}/{row.page}-{number}.jpg"
        names.append(target.write(path, buffer.getvalue()).path)
    return names
