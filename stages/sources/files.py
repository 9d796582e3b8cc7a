"""What a file's name says of it, and how to open it."""

import gzip
import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from cluster.listing import File
from cluster.storage import open_file

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png webp gif bmp tif tiff avif heic heif jp2 ppm pgm pbm ico".split()  # noqa: SIM905
)
TABLE_SUFFIXES = frozenset({"csv", "tsv", "txt", "json", "jsonl", "ndjson", "parquet"})
TAR_SUFFIXES = frozenset({"tar", "tgz"})


def suffix(name: str) -> str:
    """In lower case, looking past a final .gz."""
    _, dot, ending = name.rpartition("/")[2].lower().removesuffix(".gz").rpartition(".")
    return ending if dot else ""


def stem(name: str) -> str:
    return posixpath.splitext(name.removesuffix(".gz"))[0]


def is_compressed(file: File) -> bool:
    return file.name.lower().endswith((".gz", ".tgz"))


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    with open_file(file.url) as raw:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_compressed(file) else raw


@contextmanager
def open_text(file: File) -> Iterator[IO[str]]:
    """Bytes that are not UTF-8 come through as surrogates, for `is_text` to find."""
    with open_bytes(file) as raw:
        yield io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def is_text(text: str) -> bool:
    return "\0" not in text and (text.isascii() or text == text.encode(errors="ignore").decode())
