"""The words that a PDF page says it has, with their boxes and fonts."""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from pypdfium2 import raw

from stages.ocr.documents import PdfPage
from stages.ocr.geometry import Boxes, Matrix, moved, scaling
from stages.ocr.grouping import reads_leftwards
from stages.shards.pages import Box, around

# pdfium marks a hyphen at the end of a line with U+0002, and leaves out the line break.
WORD_OR_BREAK = re.compile(r"[^\s\x02]+\x02?|\n")
SHAPED = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")
ACCENTS = {"\u00b4": "\u0301", "\u00a8": "\u0308", "\u02c6": "\u0302", "\u02dc": "\u0303"}
LOOSE_ACCENT = re.compile(rf"([{''.join(ACCENTS)}])([aeiou\u0131nAEIOU])")
WORDS_TO_TURN_BY, MOST_LEAN_DEGREES = 24, 1
GRID = 1 << 16


class TextLayer(NamedTuple):
    """Each list has an item for each word, in the order in which the page draws them."""

    texts: list[str]
    boxes: Boxes
    """In the page's points, as it is shown."""
    lines: list[int]
    fonts: list[bytes]
    unmapped_fonts: set[bytes]
    """Those that do not say which characters their glyphs are."""
    turns: int
    """The clockwise quarter turns that put most of it upright."""


def read_text_layer(page: PdfPage) -> TextLayer | None:
    """None if there is none, or if it leans, as over a skewed scan."""
    text_page = page.page.get_textpage()
    handle = text_page.raw
    codes = map(partial(raw.FPDFText_GetUnicode, handle), range(text_page.count_chars()))
    words = list(_words(handle, "".join(map(chr, codes))))
    if not words:
        return None
    starts, texts, boxes, lines, fonts = map(list, zip(*words, strict=True))
    sampled = starts[:: math.ceil(len(starts) / WORDS_TO_TURN_BY)]
    angles = Counter(round(math.degrees(raw.FPDFText_GetCharAngle(handle, at))) for at in sampled)
    lean = angles.most_common(1)[0][0] + page.page.get_rotation()
    if abs(lean - 90 * round(lean / 90)) >= MOST_LEAN_DEGREES:
        return None
    unmapped = {
        font
        for font, start in dict(zip(fonts, starts, strict=True)).items()
        if raw.FPDFText_HasUnicodeMapError(handle, start) == 1
    }
    shown = moved(boxes, _as_shown(page))
    return TextLayer(texts, shown, lines, fonts, unmapped, -round(lean / 90) % 4)


def _words(handle: Any, text: str) -> Iterator[tuple[int, str, Box, int, bytes]]:
    """Asks for a word's rectangles, which takes a third of the calls that its characters would."""
    left, top, right, bottom = edges = [ctypes.c_double() for _ in range(4)]
    pointers, font = list(map(ctypes.byref, edges)), ctypes.create_string_buffer(256)
    line = 0
    for match in WORD_OR_BREAK.finditer(text):
        word, start = match[0], match.start()
        boxes = []
        for index in range(raw.FPDFText_CountRects(handle, start, len(word))):
            raw.FPDFText_GetRect(handle, index, *pointers)
            boxes.append((left.value, bottom.value, right.value, top.value))
        if boxes and word != "\n":
            raw.FPDFText_GetFontInfo(handle, start, font, len(font), None)
            plain = word if word.isascii() else _plain(_by_glyph(handle, start, word))
            box = boxes[0] if len(boxes) == 1 else around(boxes)
            yield start, plain.replace("\x02", "-") or "\ufffd", box, line, font.value
        line += word[-1] in "\n\x02"


def _by_glyph(handle: Any, start: int, word: str) -> str:
    """Turning leftward text round, pdfium also turns the letters within a ligature."""
    if not reads_leftwards(word):
        return word
    x, y = ctypes.c_double(), ctypes.c_double()

    def origin(index: int) -> tuple[float, float]:
        raw.FPDFText_GetCharOrigin(handle, start + index, x, y)
        return x.value, y.value

    mapped = (n for n in range(len(word)) if not raw.FPDFText_HasUnicodeMapError(handle, start + n))
    return "".join(word[n] for _, glyph in groupby(mapped, origin) for n in reversed(list(glyph)))


def _plain(word: str) -> str:
    """With surrogate pairs joined, ligatures spelt out, and TeX's accents on their letters."""
    word = word.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    word = SHAPED.sub(lambda match: unicodedata.normalize("NFKC", match[0]), word)
    word = LOOSE_ACCENT.sub(lambda m: m[2].replace("\u0131", "i") + ACCENTS[m[1]], word)
    return unicodedata.normalize("NFC", word)


def _as_shown(page: PdfPage) -> Matrix:
    """From the PDF's own coordinates, by way of pdfium's, which knows the rotation and crop box."""
    x, y = ctypes.c_double(), ctypes.c_double()
    corners = []
    for corner in ((GRID, 0), (0, GRID), (0, 0)):
        raw.FPDF_DeviceToPage(page.page, 0, 0, GRID, GRID, 0, *corner, x, y)
        corners.append(np.array([x.value, y.value, 1]))
    across, down, origin = corners
    from_unit_square = np.column_stack([across - origin, down - origin, origin])
    return scaling((1, 1), page.size) @ np.linalg.inv(from_unit_square)
