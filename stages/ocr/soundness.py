"""Whether a text layer says what the page shows."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from stages.ocr.geometry import areas, overlaps, thicknesses
from stages.ocr.text_layer import TextLayer

if TYPE_CHECKING:
    from stages.ocr.recognition import Reading

NO_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
PUNCTUATION = ".,;:!?()[]\"'*\u2018\u2019\u201c\u201d\u00ab\u00bb"
WORDLIKE = re.compile(r"(?=.*[aeiouy])(?!.*[^aeiouy]{5})[a-z]+")
NUMBER = re.compile(r"[-+$\u00a3\u20ac]?[\d.,:/\u2013-]+%?")
PLAUSIBLE_SHARE, SHORTEST_JUDGED, WORDS_TO_CHECK = 0.8, 3, 5
SURE_READING, LEAST_LIKENESS = 0.85, 0.5


def sound_words(
    layer: TextLayer, inked: Sequence[int], read: Callable[[list[int]], Sequence["Reading"]]
) -> list[int]:
    """Those of the `inked` words that can be believed.

    Where a font's words look odd, OCR of a few of them decides for the font.
    """
    by_font = defaultdict(list)
    for index in inked:
        by_font[layer.fonts[index]].append(index)
    sound = []
    for font, own in by_font.items():
        judged = [index for index in own if len(layer.texts[index]) >= SHORTEST_JUDGED]
        unmapped = font in layer.unmapped_fonts
        odd = [index for index in judged if unmapped or not _is_plausible(layer.texts[index])]
        if len(odd) > (1 - PLAUSIBLE_SHARE) * len(judged):
            checked = sorted(odd, key=lambda index: -len(layer.texts[index]))[:WORDS_TO_CHECK]
            if not _agree([layer.texts[index] for index in checked], read(checked)):
                continue
        sound += [index for index in own if not NO_CHARACTER.search(layer.texts[index])]
    return sorted(sound)


def _agree(texts: Sequence[str], readings: Sequence["Reading"]) -> bool:
    """True also if OCR cannot tell, as for a script that it does not know."""
    votes = []
    for said, reading in zip(texts, readings, strict=True):
        seen = "".join(word.text for word in reading.words)
        if NO_CHARACTER.search(said) or reading.confidence >= SURE_READING:
            votes.append(SequenceMatcher(None, said, seen).ratio() >= LEAST_LIKENESS)
    return 2 * sum(votes) >= len(votes)


@lru_cache(1 << 16)
def _is_plausible(text: str) -> bool:
    """A number, a word that could be pronounced, or letters beyond Latin."""
    core = text.strip(PUNCTUATION)
    if not core or NUMBER.fullmatch(core) or min(core) >= "\u0370":
        return True
    parts = re.split(
        "[-/'\u2019]", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", core))
    )
    cased = all(not part or part.islower() or part.istitle() or part.isupper() for part in parts)
    return cased and bool(WORDLIKE.fullmatch("".join(parts).lower()))


def without_overtyped(layer: TextLayer, shown: list[int]) -> list[int]:
    """Less the words that others were put over later: corrections, shadows and false bold."""
    boxes, lines = layer.boxes[shown], np.array(layer.lines)[shown]
    starts = np.flatnonzero(np.diff(lines, prepend=-1))
    spans = np.hstack(
        [np.minimum.reduceat(boxes, starts)[:, :2], np.maximum.reduceat(boxes, starts)[:, 2:]]
    )
    crossed = np.triu(overlaps(spans, spans) > np.minimum.outer(areas(spans), areas(spans)) / 2, 1)
    if not crossed.any():
        return shown
    later = np.triu(overlaps(boxes, boxes), 1) * (
        thicknesses(boxes) < 2 * thicknesses(boxes)[:, None]
    )
    return [
        index for index, kept in zip(shown, later.sum(1) <= areas(boxes) / 2, strict=True) if kept
    ]
