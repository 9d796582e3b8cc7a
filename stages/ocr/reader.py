"""Reads one page, by whichever means suits it. It runs in a sandbox."""

import math
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
import simplejpeg
from pydantic_core import to_json

from cluster.listing import File
from stages.errors import Rejected
from stages.ocr.annotations import read_annotations
from stages.ocr.composing import as_given, grouped
from stages.ocr.documents import Document, Page, PdfPage, open_document
from stages.ocr.findings import Findings
from stages.ocr.geometry import moved_runs
from stages.ocr.layered import read_layered
from stages.ocr.settings import ReadingSettings
from stages.shards.pages import Layout, text_of

if TYPE_CHECKING:
    from stages.ocr.engine import Engine

QUALITY, LONGEST_SIDE = 90, 16_000
LONGEST_SHAPE = 3
"""A longer page, such as a till roll, is stored as wide as one of this shape would be."""


class ReadPage(NamedTuple):
    image: bytes
    size: tuple[int, int]
    original: tuple[int, int]
    text: str
    layout: str


def page_reader(settings: ReadingSettings) -> "PageReader":
    cv2.setNumThreads(1)
    return PageReader(settings)


class PageReader:
    def __init__(self, settings: ReadingSettings) -> None:
        self._settings = settings
        self._open = lru_cache(1)(open_document)

    @cached_property
    def _engine(self) -> "Engine":
        from stages.ocr.engine import Engine  # Born-digital pages rarely need it.

        return Engine(self._settings.min_confidence)

    def __call__(self, url: str, number: int | None, annotation: File | None) -> ReadPage | int:
        """With no number, counts the document's pages."""
        try:
            document = self._open(url)
            return len(document) if number is None else self._read(document, number, annotation)
        except Exception:
            self._open.cache_clear()  # A fault can leave a document at the wrong place.
            raise

    def _read(self, document: Document, number: int, annotation: File | None) -> ReadPage:
        page, settings = document.page(number), self._settings
        stretch = max(1, max(page.size) / min(page.size) / LONGEST_SHAPE)
        longest = min(LONGEST_SIDE, round(stretch * settings.image_size))
        if not annotation:
            found = self._find(page, longest)
            found.check()
            parts = grouped(found.runs, found.picture.size, settings.regions == "sentence")
        elif isinstance(page, PdfPage) or len(document) > 1:
            raise Rejected("unreadable_annotation", "only single images can be annotated")
        else:
            regions = read_annotations(annotation, page.size)
            picture = page.picture(0)
            runs = moved_runs([region.words for region in regions], picture.from_original)
            found = Findings(picture, runs, [], "annotation").fitted(longest)
            parts = as_given(found.runs, [region.label for region in regions], found.picture.size)
        picture = found.picture
        (cos, _, _), (sin, _, _), _ = picture.from_original
        layout: Layout = {
            "pages": len(document),
            "read_by": found.read_by,
            "rotation": round(math.degrees(math.atan2(sin, cos)), 1) + 0.0,
            "to_original": np.linalg.inv(picture.from_original)[:2].round(6).tolist(),
            "unread": [[round(edge) for edge in line.box] for line in found.unread],
            "words": parts.words,
            "lines": parts.lines,
            "regions": parts.regions,
        }
        image = simplejpeg.encode_jpeg(picture.pixels, QUALITY, "RGBX", "420", fastdct=False)
        original = round(page.size[0]), round(page.size[1])
        return ReadPage(image, picture.size, original, text_of(layout), to_json(layout).decode())

    def _find(self, page: Page, longest: int) -> Findings:
        found = None
        if self._settings.text_layer and isinstance(page, PdfPage):
            found = read_layered(page, longest, lambda: self._engine)
        return found.fitted(longest) if found else self._engine.read_page(page.picture, longest)
