"""Whether a text layer says what the page shows, and all of it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from stages.ocr.geometry import Boxes
from stages.ocr.text_layer import TextLayer
from stages.shards.pages import Box, around

if TYPE_CHECKING:
    from stages.ocr.recognition import Reading

Grey = NDArray[np.uint8]

NO_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
PUNCTUATION = ".,;:!?()[]\"'*\u2018\u2019\u201c\u201d\u00ab\u00bb"
WORDLIKE = re.compile(r"(?=.*[aeiouy])(?!.*[^aeiouy]{5})[a-z]+")
NUMBER = re.compile(r"[-+$\u00a3\u20ac]?[\d.,:/\u2013-]+%?")
PLAUSIBLE_SHARE, SHORTEST_JUDGED, WORDS_TO_CHECK = 0.8, 3, 5
SURE_READING, LEAST_LIKENESS = 0.85, 0.5
LEAST_CONTRAST, LEAST_STRAY_CONTRAST = 12, 48
LETTER_HEIGHTS = range(5, 80)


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


class Strays(NamedTuple):
    """The marks that no word covers."""

    letters: float
    """About how many they could be."""
    box: Box


class Ink:
    """Where a picture has edges, at half its size. So light text on a dark ground is ink too."""

    def __init__(self, grey: Grey) -> None:
        even = grey[: max(2, len(grey) & ~1), : max(2, grey.shape[1] & ~1)]
        size = [-(-side // 2) for side in even.shape[::-1]]
        half = cv2.resize(even, size, interpolation=cv2.INTER_AREA)
        self._edges = cv2.morphologyEx(half, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))

    def under(self, boxes: Boxes) -> list[int]:
        """The boxes that hold any, and so are neither hidden nor outside the picture."""
        sums = cv2.integral((self._edges > LEAST_CONTRAST).view(np.uint8))
        x0, y0, x1, y1 = self._cells(boxes, 0).T
        return np.flatnonzero(sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]).tolist()

    def outside(self, boxes: Boxes) -> Strays:
        stray = (self._edges > LEAST_STRAY_CONTRAST).view(np.uint8)
        for x0, y0, x1, y1 in self._cells(boxes, 1).tolist():
            stray[y0:y1, x0:x1] = 0
        letters, marks = 0.0, []
        for outline in cv2.findContours(stray, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
            # A frame or a table's cell has few corners for its width.
            if len(outline) > 8:
                x, y, width, height = cv2.boundingRect(outline)
                if height in LETTER_HEIGHTS:
                    letters += min(1.5 * width / height, len(outline) / 12)
                    marks.append([2 * x, 2 * y, 2 * (x + width), 2 * (y + height)])
        return Strays(letters, around(marks or [[0] * 4]))

    def _cells(self, boxes: Boxes, margin: int) -> NDArray[np.int64]:
        cells = np.floor(boxes / 2).astype(np.int64) + np.array([0, 0, 1, 1])
        cells += margin * np.array([-1, -1, 1, 1])
        return cells.clip(0, self._edges.shape[::-1] * 2)
