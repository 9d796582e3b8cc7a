"""The words that a PDF page says it has, with their boxes and fonts."""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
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
# Other control characters are glyphs without a meaning, such as old TeX's ligatures.
WORD_OR_BREAK = re.compile("[^ \t\r\n\x02\xa0\u2000-\u200a\u2028\u202f\u3000]+\x02?|\n")
SHAPED = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")
ACCENTS = {"\u00b4": "\u0301", "\u00a8": "\u0308", "\u02c6": "\u0302", "\u02dc": "\u0303"}
LOOSE_ACCENT = re.compile(rf"([{''.join(ACCENTS)}])([aeiou\u0131nAEIOU])")
WORDS_TO_TURN_BY, LEVEL_SHARE = 24, 0.15
GRID = 1 << 16


class TextLayer(NamedTuple):
    """Each list has an item for each word, in the order in which the page draws them."""

    texts: list[str]
    boxes: Boxes
    """In the page's points, as it is shown."""
    lines: list[int]
    fonts: list[bytes]
    """By address, since several may have one name."""
    unmapped_fonts: set[bytes]
    """Those that do not say which characters their glyphs are."""
    turns: int
    """The clockwise quarter turns that put most of it upright."""


def read_text_layer(page: PdfPage) -> TextLayer | None:
    """None if there is none, or if it leans, as over a skewed scan."""
    text_page = page.page.get_textpage()
    handle = text_page.raw
    count, text = text_page.count_chars(), text_page.get_text_range().replace("\ufffe", "\x02")
    if len(text) != count:  # It left some out, so places in it are not those of the characters.
        text = "".join(map(chr, map(partial(raw.FPDFText_GetUnicode, handle), range(count))))
    words = list(_words(handle, text))
    if not words:
        return None
    starts, texts, boxes, lines, fonts = map(list, zip(*words, strict=True))
    sampled = starts[:: math.ceil(len(starts) / WORDS_TO_TURN_BY)]
    leans = Counter(
        (round(math.degrees(raw.FPDFText_GetCharAngle(handle, at))) + page.page.get_rotation())
        % 360
        for at in sampled
    )
    # A chart's labels may outnumber its level words.
    level = Counter({lean: count for lean, count in leans.items() if lean % 90 == 0})
    if level.total() < LEVEL_SHARE * len(sampled):
        return None
    lean = 0 if level[0] >= LEVEL_SHARE * len(sampled) else level.most_common(1)[0][0]
    unmapped = {
        font
        for font, start in dict(zip(fonts, starts, strict=True)).items()
        if raw.FPDFText_HasUnicodeMapError(handle, start) == 1
    }
    shown = moved(boxes, _as_shown(page))
    return TextLayer(texts, shown, lines, fonts, unmapped, -lean // 90 % 4)


def _words(handle: Any, text: str) -> Iterator[tuple[int, str, Box, int, bytes]]:
    """Asks for a word's rectangles, which takes a third of the calls that its characters would."""
    left, top, right, bottom = edges = [ctypes.c_double() for _ in range(4)]
    pointers, line = list(map(ctypes.byref, edges)), 0
    waiting = [match.span() for match in WORD_OR_BREAK.finditer(text)][::-1]
    while waiting:
        start, stop = waiting.pop()
        word, boxes = text[start:stop], []
        for index in range(raw.FPDFText_CountRects(handle, start, len(word))):
            raw.FPDFText_GetRect(handle, index, *pointers)
            boxes.append((left.value, bottom.value, right.value, top.value))
        if len(boxes) > 1 and (jump := _jump(handle, start, stop, boxes)):
            waiting += [(jump, stop), (start, jump)]
            continue
        if boxes and word != "\n":
            font = raw.FPDFTextObj_GetFont(raw.FPDFText_GetTextObject(handle, start))
            plain = word if word.isascii() else _plain(_by_glyph(handle, start, word))
            box = boxes[0] if len(boxes) == 1 else around(boxes)
            yield start, plain.replace("\x02", "-") or "\ufffd", box, line, bytes(font)
        line += word[-1] in "\n\x02"


def _jump(handle: Any, start: int, stop: int, boxes: Sequence[Box]) -> int | None:
    """Where the text leaves its line. pdfium takes a column of short cells for one upright word."""
    tallest, (_, bottom, _, top) = max(box[3] - box[1] for box in boxes), around(boxes)
    if top - bottom < 2 * tallest:
        return None
    angle, (x0, y0) = raw.FPDFText_GetCharAngle(handle, start), _origin(handle, start)
    origins = ((index, *_origin(handle, index)) for index in range(start + 1, stop))
    aside = ((n, (x - x0) * math.sin(angle) + (y - y0) * math.cos(angle)) for n, x, y in origins)
    return next((index for index, distance in aside if abs(distance) > tallest), None)


def _origin(handle: Any, index: int) -> tuple[float, float]:
    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetCharOrigin(handle, index, x, y)
    return x.value, y.value


def _by_glyph(handle: Any, start: int, word: str) -> str:
    """pdfium turns leftward text round: at times not at all, and otherwise within ligatures too."""
    if not reads_leftwards(word):
        return word
    places = range(start, start + len(word))
    mapped = [index for index in places if not raw.FPDFText_HasUnicodeMapError(handle, index)]
    glyphs = [list(own) for _, own in groupby(mapped, partial(_origin, handle))]
    angle = raw.FPDFText_GetCharAngle(handle, start)
    first, last = (_along(handle, index, angle) for index in (start, places[-1]))
    rightwards = last > first and all(map(reads_leftwards, (word[0], word[-1])))
    order = mapped[::-1] if rightwards else [index for glyph in glyphs for index in glyph[::-1]]
    letters = (word[index - start] for index in order)
    # A Latin accent among them is a glyph's number, which pdfium gave for want of its meaning.
    return "".join(letter for letter in letters if unicodedata.category(letter) != "Sk")


def _along(handle: Any, index: int, angle: float) -> float:
    left, right, bottom, top = edges = [ctypes.c_double() for _ in range(4)]
    raw.FPDFText_GetCharBox(handle, index, *edges)
    x, y = left.value + right.value, bottom.value + top.value
    return x * math.cos(angle) - y * math.sin(angle)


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
