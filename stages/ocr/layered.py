"""Reads a PDF page from its text layer, and by OCR where that falls short."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from stages.ocr.documents import PdfPage
from stages.ocr.findings import Findings
from stages.ocr.geometry import Boxes, Run, areas, moved, overlaps, thicknesses
from stages.ocr.ink import Ink
from stages.ocr.soundness import sound_words, without_overtyped
from stages.ocr.text_layer import TextLayer, read_text_layer
from stages.shards.pages import Word, around

if TYPE_CHECKING:
    from stages.ocr.engine import Engine

LEAST_LEGIBLE_SIDE = 1600
FEWEST_MISSING_LETTERS = 4
WRITING = re.compile(r"\d|\w\w")  # And not a tick box or a bullet.
WATERMARK_SHARE = 0.04
"""Of the page's long side. A thicker word's box may have other writing under it."""


def read_layered(page: PdfPage, longest: int, engine: Callable[[], "Engine"]) -> Findings | None:
    """None if there is no text layer to believe."""
    if not (layer := read_text_layer(page)):
        return None
    picture = page.picture(layer.turns, max(longest, LEAST_LEGIBLE_SIDE))
    grey, boxes = picture.grey(), moved(layer.boxes, picture.from_original)
    ink = Ink(grey)
    if not (shown := ink.under(boxes, layer.texts)):
        return None
    seen = without_overtyped(layer, shown)
    if not (sound := sound_words(layer, seen, lambda some: engine().read_words(grey, boxes[some]))):
        return None
    lost = [index for index in set(seen).difference(sound) if WRITING.search(layer.texts[index])]
    # What lies within a garbled word is part of the garble.
    within = overlaps(boxes[sound], boxes[lost]).sum(1) > 0.9 * areas(boxes[sound])
    sound = [index for index, garbled in zip(sound, within, strict=True) if not garbled]
    covering = boxes[sound][thicknesses(boxes[sound]) < WATERMARK_SHARE * max(picture.size)]
    missing, where = ink.outside(covering)
    if lost:
        where = around([*boxes[lost].tolist(), *[where] * bool(missing)])
    elif missing < FEWEST_MISSING_LETTERS:
        return Findings(picture, _runs(layer, boxes, sound), [], "text_layer")
    # A stamp or a header does not say which way up the scan under it is.
    if missing > sum(len(layer.texts[index]) for index in sound):
        read = engine().read_page(page.picture, longest)
        boxes = moved(layer.boxes, read.picture.from_original)
    else:
        read = engine().read_gaps(picture, where, covering)
    outside = (_outside(run, boxes[sound]) for run in read.runs)
    added = [run for run in outside if WRITING.search("".join(word.text for word in run))]
    runs, unread = [*_runs(layer, boxes, sound), *added], _outside(read.unread, boxes[sound])
    return Findings(read.picture, runs, unread, "text_layer+ocr" if added else "text_layer")


def _runs(layer: TextLayer, boxes: Boxes, sound: Sequence[int]) -> list[Run]:
    texts, edges = layer.texts, boxes.tolist()
    lines = groupby(sound, layer.lines.__getitem__)
    return [[Word(texts[index], edges[index]) for index in own] for _, own in lines]


def _outside(words: Run, known: Boxes) -> Run:
    """Those that are not another reading of a known word."""
    boxes = [word.box for word in words]
    shared = overlaps(boxes, known) > np.minimum(areas(boxes)[:, None], areas(known)) / 4
    repeated = (shared & (thicknesses(known) < 3 * thicknesses(boxes)[:, None])).any(1)
    return [word for word, again in zip(words, np.ravel(repeated), strict=True) if not again]
