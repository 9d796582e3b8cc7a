"""Reads one page, by whichever means suits it. It runs in a sandbox."""

import math
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
import simplejpeg
from pydantic_core import to_json

from cluster.listing import File
from stages.errors import Rejected
from stages.ocr.annotations import read_annotations
from stages.ocr.composing import Parts, as_given, grouped
from stages.ocr.documents import Page, PdfPage, open_document
from stages.ocr.geometry import Boxes, Picture, Run, areas, moved, moved_runs, overlaps
from stages.ocr.settings import Reading
from stages.ocr.soundness import Ink, sound_words
from stages.ocr.text_layer import TextLayer, read_text_layer
from stages.shards.pages import Box, Layout, Word, text_of

if TYPE_CHECKING:
    from stages.ocr.engine import Engine

QUALITY = 90
LEAST_LEGIBLE_SIDE = 1600
FEWEST_MISSING_LETTERS = 4
WRITING = re.compile(r"\d|\w\w")  # And not a tick box or a bullet.
MOST_LINES = 5000
MOST_UNREAD_SHARE, FEWEST_UNREAD_LINES = 0.9, 2


class ReadPage(NamedTuple):
    image: bytes
    size: tuple[int, int]
    original: tuple[int, int]
    text: str
    layout: str


class _Found(NamedTuple):
    picture: Picture
    runs: Sequence[Run]
    unread: Sequence[Box]
    read_by: str


def page_reader(settings: Reading) -> "PageReader":
    cv2.setNumThreads(1)
    return PageReader(settings)


class PageReader:
    def __init__(self, settings: Reading) -> None:
        self._settings = settings
        self._open = lru_cache(1)(open_document)

    @cached_property
    def _engine(self) -> "Engine":
        from stages.ocr.engine import Engine  # Born-digital pages rarely need it.

        return Engine(self._settings.min_confidence)

    def __call__(self, url: str, number: int | None, annotation: File | None) -> ReadPage | int:
        """With no number, counts the document's pages."""
        document = self._open(url)
        if number is None:
            return len(document)
        page = document.page(number)
        if annotation:
            if isinstance(page, PdfPage) or len(document) > 1:
                raise Rejected("unreadable_annotation", "only single images can be annotated")
            found, parts = self._annotated(page, annotation)
        else:
            found = _fitted(
                self._from_text_layer(page) or self._scanned(page), self._settings.image_size
            )
            _check(found)
            parts = grouped(found.runs, found.picture.size, self._settings.regions == "sentence")
        picture = found.picture
        (cos, _, _), (sin, _, _), _ = picture.from_original
        layout: Layout = {
            "pages": len(document),
            "read_by": found.read_by,
            "rotation": round(math.degrees(math.atan2(sin, cos)), 1) + 0.0,
            "to_original": np.linalg.inv(picture.from_original)[:2].round(6).tolist(),
            "unread": [[round(edge) for edge in box] for box in found.unread],
            "words": parts.words,
            "lines": parts.lines,
            "regions": parts.regions,
        }
        image = simplejpeg.encode_jpeg(picture.pixels, QUALITY, "RGBX", "420", fastdct=False)
        original = round(page.size[0]), round(page.size[1])
        return ReadPage(image, picture.size, original, text_of(layout), to_json(layout).decode())

    def _annotated(self, page: Page, annotation: File) -> tuple[_Found, Parts]:
        regions = read_annotations(annotation)
        picture = page.picture(0).levelled(0, self._settings.image_size)
        runs = moved_runs([region.words for region in regions], picture.from_original)
        parts = as_given(runs, [region.label for region in regions], picture.size)
        return _Found(picture, runs, [], "annotation"), parts

    def _scanned(self, page: Page) -> _Found:
        return _Found(*self._engine.read_page(page.picture, self._settings.image_size), "ocr")

    def _from_text_layer(self, page: Page) -> _Found | None:
        if not (self._settings.text_layer and isinstance(page, PdfPage)):
            return None
        if not (layer := read_text_layer(page)):
            return None
        picture = page.picture(layer.turns, max(self._settings.image_size, LEAST_LEGIBLE_SIDE))
        grey, boxes = picture.grey(), moved(layer.boxes, picture.from_original)
        ink = Ink(grey)
        sound = sound_words(
            layer, ink.under(boxes), lambda some: self._engine.read_words(grey, boxes[some])
        )
        missing, where = ink.outside(boxes[sound])
        if not sound:
            return None
        if missing < FEWEST_MISSING_LETTERS:
            return _Found(picture, _runs(layer, boxes, sound), [], "text_layer")
        # A stamp or a header does not say which way up the scan under it is.
        if missing > sum(len(layer.texts[index]) for index in sound):
            picture, read, unread = self._engine.read_page(page.picture, self._settings.image_size)
            boxes = moved(layer.boxes, picture.from_original)
        else:
            _, read, unread = self._engine.read_gaps(picture, where, boxes[sound])
        outside = (_outside(run, boxes[sound]) for run in read)
        added = [run for run in outside if WRITING.search("".join(word.text for word in run))]
        unread = [word.box for word in _outside([Word("", box) for box in unread], boxes[sound])]
        runs = [*_runs(layer, boxes, sound), *added]
        return _Found(picture, runs, unread, "text_layer+ocr" if added else "text_layer")


def _fitted(found: _Found, longest: int) -> _Found:
    if (small := found.picture.levelled(0, longest)) is found.picture:
        return found
    onto = found.picture.onto(small)
    unread = moved(found.unread, onto).tolist()
    return _Found(small, moved_runs(found.runs, onto), unread, found.read_by)


def _runs(layer: TextLayer, boxes: Boxes, sound: Sequence[int]) -> list[Run]:
    texts, edges = layer.texts, boxes.tolist()
    lines = groupby(sound, layer.lines.__getitem__)
    return [[Word(texts[index], edges[index]) for index in own] for _, own in lines]


def _outside(words: Run, covered: Boxes) -> Run:
    boxes = [word.box for word in words]
    clear = overlaps(boxes, covered).sum(1) < areas(boxes) / 4
    return [word for word, kept in zip(words, clear, strict=True) if kept]


def _check(found: _Found) -> None:
    if len(found.runs) > MOST_LINES:
        raise Rejected("too_many_lines", f"{len(found.runs):,}")
    unread = sum(max(x1 - x0, y1 - y0) for x0, y0, x1, y1 in found.unread)
    read = sum(word.box[2] - word.box[0] for run in found.runs for word in run) if unread else 0
    if len(found.unread) >= FEWEST_UNREAD_LINES and unread > MOST_UNREAD_SHARE * (unread + read):
        detail = "most lines are in a script that OCR does not know, handwritten or too blurred"
        raise Rejected("unreadable_writing", detail)
