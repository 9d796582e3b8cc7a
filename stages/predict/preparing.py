"""Turns a user's files into what the model's training data looked like, with the same code."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import IO, Any, NamedTuple

from PIL import Image

from cluster.listing import MISSING, File, list_files
from cluster.storage import open_file
from stages.errors import Rejected
from stages.images.convert import convert
from stages.images.decode import naming_faults
from stages.images.settings import PixelSettings
from stages.predict.predictor import Prepared
from stages.sources.entry import LARGEST_IMAGE
from stages.sources.files import IMAGE_SUFFIXES, suffix

Input = str | os.PathLike[str] | bytes | bytearray | IO[bytes] | Image.Image
Content = tuple[str, object]
"""With the name that its answers get."""
SAVED_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I", "I;16", "F")


class Item(NamedTuple):
    source: str
    page: int | None
    sample: Prepared | Rejected


def contents_of(inputs: Input | Iterable[Input], with_pdfs: bool) -> Iterator[Content]:
    """A path may be a folder or a pattern. An input with no path is named by its place."""
    is_one = isinstance(inputs, str | bytes | bytearray | io.IOBase)
    for place, given in enumerate(
        inputs if isinstance(inputs, Iterable) and not is_one else [inputs]
    ):
        if isinstance(given, str | os.PathLike):
            files = _files_at(os.fspath(given), with_pdfs)
            yield from (
                (file.name.encode(errors="backslashreplace").decode(), file) for file in files
            )
        else:
            yield str(place), given


def as_images(contents: Iterable[Content], settings: Mapping[str, Any]) -> Iterator[Item]:
    pixels = PixelSettings(**settings)
    for source, content in contents:
        try:
            yield Item(source, None, Prepared(convert(_read(content), pixels).data))
        except Rejected as fault:
            yield Item(source, None, fault)


def as_pages(contents: Iterable[Content], settings: Mapping[str, Any]) -> Iterator[Item]:
    from stages.ocr.asking import ask, page_sandbox
    from stages.ocr.settings import PageLimits, ReadingSettings

    with closing(page_sandbox(ReadingSettings(**settings), PageLimits())) as sandbox:
        for source, content in contents:
            with tempfile.NamedTemporaryFile(buffering=0) as copy:
                try:
                    copy.write(_read(content))
                    count = ask(sandbox, copy.name, None, None)
                except Rejected as fault:
                    count = fault
                if isinstance(count, Rejected):
                    yield Item(source, None, count)
                    continue
                for number in range(1, count + 1):
                    page = ask(sandbox, copy.name, number, None)
                    is_read = not isinstance(page, Rejected)
                    yield Item(
                        source, number, Prepared(page.image, page.layout) if is_read else page
                    )


def _encoded(image: Image.Image) -> bytes:
    """One that was opened and never loaded is read as its file would be."""
    if getattr(image, "tile", None) and (file := getattr(image, "fp", None)) and not image.tell():
        file.seek(0)
        return bytes(file.read())
    plain = (
        image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.mode not in SAVED_MODES
        else image
    )
    kind = "TIFF" if plain.mode in ("F", "I") else "PNG"
    plain.save(buffer := io.BytesIO(), kind, exif=image.getexif(), compress_level=0)
    return buffer.getvalue()


def _files_at(path: str, with_pdfs: bool) -> list[File]:
    """Named as the user would name them. In a folder, only pictures count."""
    location = path if "://" in path else os.path.abspath(os.path.expanduser(path))
    try:
        files = list_files(location)
    except FileNotFoundError:
        files = []
    if [file.url for file in files] == [location]:
        return [files[0]._replace(name=path)]
    endings = IMAGE_SUFFIXES | ({"pdf"} if with_pdfs else set())
    is_relative = "://" not in path and not os.path.isabs(path)
    pictures = (file for file in files if suffix(file.name) in endings)
    named = [f._replace(name=os.path.relpath(f.url) if is_relative else f.url) for f in pictures]
    return named or [File(path, location, MISSING)]


def _read(content: object) -> bytes:
    if isinstance(content, File):
        return _read_file(content)
    with naming_faults():
        if isinstance(content, Image.Image):
            return _encoded(content)
        data = content.read() if isinstance(content, io.IOBase) else content
    if not isinstance(data, bytes | bytearray):
        raise Rejected("not_an_image", f"it is a {type(data).__name__}")
    return bytes(data)


def _read_file(content: File) -> bytes:
    if content.size == MISSING:
        raise Rejected("missing_file", "there is no such file, or no picture in it")
    if content.size > LARGEST_IMAGE:
        raise Rejected("too_many_bytes", f"{content.size:,}")
    try:
        with open_file(content.url) as file:
            return file.read()
    except OSError as error:
        raise Rejected("unreadable_file", error) from None
