"""Opens PDFs and scans, and makes pictures of their pages."""

import math
import shutil
import tempfile
from typing import IO, Any, Protocol

import numpy as np
import pypdfium2 as pdfium
from PIL import Image, ImageSequence

from cluster.storage import is_local, open_file
from stages.errors import Rejected
from stages.images.decode import Filters, Size, decode, naming_faults, pixels_of
from stages.ocr.geometry import Picture, scaling, turning

MOST_PAGES = 100_000
MOST_PIXELS, MOST_INCHES = 100_000_000, 150
SCAN_PIXELS, RENDERED_PIXELS = 9_000_000, 4_500_000
LARGEST_IMAGE_BYTES = 1 << 30
SUBFILE, THUMBNAIL = 254, 1
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Page(Protocol):
    size: tuple[float, float]
    """As it was, in pixels or points."""

    def picture(self, turns: int) -> Picture:
        """Fine enough to read, after so many clockwise quarter turns."""


class Document(Protocol):
    def __len__(self) -> int: ...
    def page(self, number: int) -> Page: ...


def open_document(url: str) -> Document:
    """By its content, whatever its name says."""
    try:
        file = open_file(url) if is_local(url) else _local_copy(url)
    except (FileNotFoundError, PermissionError) as error:
        raise Rejected("unreadable_file", error.strerror or error, passing=True) from None
    start = file.read(1024)
    file.seek(0)
    kind = _Tiff if start.startswith(TIFF_SIGNATURES) else _Pdf if b"%PDF-" in start else _Image
    document: Document = kind(file)
    if not 0 < len(document) <= MOST_PAGES:
        raise Rejected("too_many_pages" if len(document) else "no_pages", f"{len(document):,}")
    return document


def _local_copy(url: str) -> IO[bytes]:
    """pdfium and libtiff take a failed read for damage, or go on with the wrong bytes."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with open_file(url) as remote:
        shutil.copyfileobj(remote, copy, 1 << 24)
    copy.seek(0)
    return copy


class _Pdf:
    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._pdf = pdfium.PdfDocument(file, autoclose=True)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise Rejected("needs_password", "save a copy without one") from None
            raise Rejected("broken_pdf", error) from None
        self._pdf.init_forms()  # Or what is filled in would not be drawn.

    def __len__(self) -> int:
        return len(self._pdf)

    def page(self, number: int) -> "PdfPage":
        try:
            return PdfPage(self._pdf[number - 1])
        except pdfium.PdfiumError as error:
            raise Rejected("broken_pdf", error) from None


class PdfPage:
    def __init__(self, page: pdfium.PdfPage) -> None:
        self.page, self.size = page, page.get_size()
        if min(self.size) < 1:
            raise Rejected("broken_pdf", "the page has no area")
        if max(self.size) > 72 * MOST_INCHES:
            raise Rejected("page_too_large", " x ".join(f"{x / 72:.0f}" for x in self.size) + " in")

    def picture(self, turns: int, longest: int | None = None) -> Picture:
        finest = math.sqrt(RENDERED_PIXELS / math.prod(self.size))
        scale = (longest - 0.5) / max(self.size) if longest else finest  # pdfium rounds up.
        bitmap = self.page.render(scale, 90 * turns, rev_byteorder=True, prefer_bgrx=True)
        matrix, turned = turning(self.size, turns * math.pi / 2)
        return Picture(bitmap.to_numpy(), scaling(turned, (bitmap.width, bitmap.height)) @ matrix)


class _Scan:
    def __init__(self, pixels: np.ndarray, size: Size, wanted: tuple[float, float]) -> None:
        self.size: tuple[float, float] = size
        self._picture = Picture(pixels, scaling(size, pixels.shape[1::-1])).resized(wanted)

    def picture(self, turns: int) -> Picture:
        matrix, _ = turning(self._picture.size, turns * math.pi / 2)
        pixels = np.ascontiguousarray(np.rot90(self._picture.pixels, -turns))
        return Picture(pixels, matrix @ self._picture.from_original)


def _readable_size(original: Size) -> Size:
    if not 0 < math.prod(original) <= MOST_PIXELS:
        raise Rejected("too_many_pixels", f"{original.width} x {original.height}")
    scale = min(1, math.sqrt(SCAN_PIXELS / math.prod(original)))
    return Size(*(max(1, round(side * scale)) for side in original))


class _Image:
    def __init__(self, file: IO[bytes]) -> None:
        with file:
            self._data = file.read(LARGEST_IMAGE_BYTES)

    def __len__(self) -> int:
        return 1

    def page(self, number: int) -> _Scan:
        pixels, original, _ = decode(
            self._data, _readable_size, Filters("catmull_rom", "catmull_rom")
        )
        return _Scan(pixels, original, pixels.shape[1::-1])


class _Tiff:
    def __init__(self, file: IO[bytes]) -> None:
        with naming_faults():
            self._image = Image.open(file, formats=["TIFF"])
            frames: Any = enumerate(ImageSequence.Iterator(self._image))
            self._frames = [
                n for n, frame in frames if not frame.tag_v2.get(SUBFILE, 0) & THUMBNAIL
            ]

    def __len__(self) -> int:
        return len(self._frames)

    def page(self, number: int) -> _Scan:
        with naming_faults():
            self._image.seek(self._frames[number - 1])
            _readable_size(Size(*self._image.size))
            pixels, _ = pixels_of(self._image)
            across, down = map(float, self._image.info.get("dpi", (1, 1)))
        size = Size(*pixels.shape[1::-1])
        width, height = _readable_size(size)
        # A fax has fewer rows to the inch than columns.
        stretch = across / down if 0 < across / 4 < down < across else 1
        return _Scan(pixels, size, (width, height * stretch))
