"""Tells what a path holds, from its listing and its first few rows and images."""

import io
import posixpath
import statistics
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from PIL import Image

from cluster.listing import File
from cluster.storage import Span, read
from stages.crawl.inputs import ARCHIVE_SUFFIXES, PAGE_SUFFIXES
from stages.errors import SettingsError
from stages.sources.coco import is_coco
from stages.sources.columns import ImageTable
from stages.sources.detect import open_source
from stages.sources.entry import Wanted
from stages.sources.files import IMAGE_SUFFIXES, TABLE_SUFFIXES, open_bytes, suffix
from stages.sources.folders import SPLIT_FOLDERS, Folder, class_of
from stages.sources.source import Source
from stages.sources.tars import Tars
from stages.stage import files_at

Kind = Literal["captions", "labels", "images", "crawl", "documents", "labelled documents"]
TEXTS: list[tuple[Kind, Wanted]] = [("captions", Wanted("caption")), ("labels", Wanted("label"))]
USUAL_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
MOST_COUNTED, LOOKED_AT = 100_000, 16
BYTES_PER_TAR_SAMPLE, BYTES_PER_CRAWLED_LINK = 30_000, 20_000


@dataclass(frozen=True)
class Holding:
    source: str
    kind: Kind
    samples: int
    """Roughly, and at most `MOST_COUNTED` of a table."""
    side: int | None = None
    """The usual short side of its images, where some could be opened."""
    split: str = ""
    """The name of its folder or file, if that is the name of a split."""
    left_out: Sequence[str] = ()
    """What lies beside it and the other splits."""


def holdings_at(location: str) -> list[Holding]:
    """One, or one for each split that the user has already made."""
    files = files_at(location, "PATH")
    tops = {file.name.partition("/")[0] for file in files if "/" in file.name}
    loose = {
        file.name for file in files if "/" not in file.name and suffix(file.name) in TABLE_SUFFIXES
    }
    coco = [file for file in files if is_coco(file)] if len(files) > 1 else []
    for names in (loose, tops):
        parts = sorted(name for name in names if _split_of(name))
        if len(parts) > 1 and not coco:
            others = sorted(names.difference(parts))
            return [replace(_holding(f"{location}/{name}"), left_out=others) for name in parts]
    if coco:  # Captions serve more tasks than object labels do.
        chosen = [file for file in coco if "caption" in file.name] or coco
        return [_holding(file.url) for file in chosen if "keypoints" not in file.name]
    return [_holding(location, files)]


def _split_of(name: str) -> str:
    word = name.lower().partition(".")[0].removesuffix("_data")
    return word if word in SPLIT_FOLDERS else ""


def _holding(location: str, files: Sequence[File] = ()) -> Holding:
    files = files or files_at(location, "PATH")
    kind, samples, images = _contents(files)
    side = _usual_side(images)
    return Holding(location, kind, samples, side, _split_of(posixpath.basename(location)))


def _contents(files: Sequence[File]) -> tuple[Kind, int, Iterator[bytes]]:
    def having(*endings: str) -> list[File]:
        return [file for file in files if suffix(file.name) in endings]

    images, pages = having(*IMAGE_SUFFIXES), having(*PAGE_SUFFIXES, *ARCHIVE_SUFFIXES, "paths")
    if pages and not having("csv", "tsv", "parquet", "pdf"):
        return "crawl", sum(file.size for file in pages) // BYTES_PER_CRAWLED_LINK, iter(())
    pdfs = having("pdf")
    if len(pdfs) > len(images) or (images and _look_like_pages(images)):
        classes = {label for file in [*pdfs, *images] for label in class_of(file.name)}
        kind: Kind = "labelled documents" if len(classes) > 1 else "documents"
        return kind, len(pdfs) + len(images), iter(())
    fault = None
    for kind, wanted in TEXTS:
        try:
            source = open_source(files, wanted)
            if found := _described(source, wanted.text):
                return kind, *found
        except SettingsError as error:
            fault = fault or (error if wanted.text == "caption" else None)
    if fault:
        raise fault
    return "images", len(images), _read(images)


def _described(source: Source, text: str) -> tuple[int, Iterator[bytes]] | None:
    """How many images it has, and some of them. None if it lacks that kind of text."""
    if isinstance(source, Tars):
        members = _first_members(source.files[0])
        captioned = any(suffix(name) in ("txt", "caption") for name, _ in members)
        captioned |= any(suffix(name) == "json" and b'"caption' in data for name, data in members)
        count = sum(file.size for file in source.files) // BYTES_PER_TAR_SAMPLE
        images = (data for name, data in members if suffix(name) in IMAGE_SUFFIXES)
        return (count, images) if captioned == (text == "caption") else None
    if isinstance(source, Folder):
        files = [file for file in source.files if suffix(file.name) in IMAGE_SUFFIXES]
        classes = {label for file in files for label in class_of(file.name)}
        described = source.has_texts() if text == "caption" else len(classes) > 1
        return (len(files), _read(files)) if described else None
    if not source.has_texts():
        return None
    if files := source.named_images():
        return len(files), _read(files)
    tables = (ImageTable.open(file, source.wanted) for file in source.files)
    rows = islice((row for table in tables for row in table.rows()), MOST_COUNTED)
    return sum(1 for _ in rows), iter(())


def _first_members(file: File) -> list[tuple[str, bytes]]:
    members = []
    with (
        suppress(tarfile.TarError, EOFError),
        open_bytes(file) as raw,
        tarfile.open(fileobj=raw, mode="r|") as tar,
    ):
        for info in islice(tar, 3 * LOOKED_AT):
            if info.isfile() and (content := tar.extractfile(info)):
                members.append((info.name, content.read()))
    return members


def _read(files: Sequence[File]) -> Iterator[bytes]:
    present = [file for file in files if file.size > 0]
    return (read(Span(file.url)) for file in present[:: len(present) // LOOKED_AT + 1])


def _opened(images: Iterator[bytes]) -> Iterator[Image.Image]:
    for data in images:
        with suppress(Exception):  # The stage will say what is wrong with it.
            image = Image.open(io.BytesIO(data), formats=USUAL_FORMATS)
            image.load()
            yield image


def _usual_side(images: Iterator[bytes]) -> int | None:
    sides = [min(image.size) for image in _opened(images)]
    return int(statistics.median(sides)) if sides else None


def _look_like_pages(files: Sequence[File]) -> bool:
    """Large, upright, grey, and mostly paper."""

    def is_a_page(image: Image.Image) -> bool:
        if image.height < max(700, 1.15 * image.width):
            return False
        _, saturation, value = image.convert("RGB").resize((64, 64)).convert("HSV").split()
        return sum(saturation.histogram()[40:]) < 200 and sum(value.histogram()[170:]) > 2800

    verdicts = list(map(is_a_page, _opened(_read(files))))
    return sum(verdicts) > len(verdicts) / 2
