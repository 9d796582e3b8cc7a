"""Groups words into lines, lines into paragraphs, and paragraphs' words into sentences."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from stages.ocr.geometry import Run, overlaps, thicknesses
from stages.shards.pages import Box, Word, around

# In heights of the text.
WIDEST_SPACE, WIDEST_JOIN, USUAL_LEADING, MOST_LEADING, INDENT = 2.2, 0.7, 0.7, 1.8, 0.8
LIKE_HEIGHTS = 1.5
SHORT_LINE, LONG_LINE = 14, 36  # In characters.
SENTENCE_END = re.compile("[.!?\u3002][\"')\u201d\u2019]*$")
ABBREVIATION = re.compile(r"\(?((\w\.)+|(Mrs?|Ms|Dr|Prof|St|No|Figs?|Eq|vs|al|cf|Inc|Co|\d+)\.)")


class Line(NamedTuple):
    words: Sequence[Word]
    box: Box
    text: str

    @classmethod
    def of(cls, words: Sequence[Word]) -> Self:
        texts, boxes, _ = zip(*words, strict=True)
        return cls(words, around(boxes), " ".join(texts))


Paragraph = list[Line]


def reads_leftwards(text: str) -> bool:
    if text.isascii():
        return False
    directions = list(map(unicodedata.bidirectional, text))
    return directions.count("R") + directions.count("AL") > directions.count("L")


def lines_of(runs: Iterable[Run]) -> list[Line]:
    """Cuts runs at wide gaps, and joins those that continue each other."""
    pieces = [Line.of(words) for run in runs for words in _without_gaps(run)]
    left, top, right, bottom = np.reshape([piece.box for piece in pieces], (-1, 4)).T[..., None]
    height = np.maximum(bottom - top, (bottom - top).T)
    gap = (left.T - right) / height.clip(1)
    level = abs(top + bottom - (top + bottom).T) < 0.8 * height
    level &= np.minimum(bottom - top, (bottom - top).T) > height / 2.5
    joined = level & (gap > -0.5) & (gap < WIDEST_JOIN) & (left < left.T)
    gap = np.where(joined, gap, np.inf)
    joined &= (gap == gap.min(1, keepdims=True, initial=np.inf)) & (
        gap == gap.min(0, initial=np.inf)
    )
    lines = []
    for chain in _chains(joined):
        own = [pieces[index] for index in chain]
        if len(own) > 1:
            own = own[::-1] if reads_leftwards("".join(piece.text for piece in own)) else own
            own = [Line.of([word for piece in own for word in piece.words])]
        lines += own
    return lines


def overlays(lines: Sequence[Line]) -> list[bool]:
    """Which lie across several others, as a watermark or a stamp does."""
    boxes = np.reshape([line.box for line in lines], (-1, 4))
    sizes = thicknesses(boxes)
    large = np.flatnonzero(sizes > 3 * np.median(sizes if lines else 0))
    crossed = np.zeros(len(lines), int)
    crossed[large] = (overlaps(boxes[large], boxes) > sizes**2).sum(1)
    return (crossed > 3).tolist()


def paragraphs_of(lines: Sequence[Line]) -> list[Paragraph]:
    left, top, right, bottom = np.reshape([line.box for line in lines], (-1, 4)).T[..., None]
    heights = (bottom - top).clip(1)
    height = np.maximum(heights, heights.T)
    gap = (top.T - bottom) / height
    below = (
        (top < top.T) & (gap > -0.5) & (gap < MOST_LEADING) & (right > left.T) & (left < right.T)
    )
    gap = np.where(below, gap, np.inf)
    nearest = gap.min(1, keepdims=True, initial=np.inf)
    usual = np.median(nearest[nearest < np.inf]) if below.any() else 0
    below &= (gap <= nearest + 0.5) & (gap < max(USUAL_LEADING, 1.25 * usual + 0.1))
    alike = height < LIKE_HEIGHTS * np.minimum(heights, heights.T)
    paragraphs: list[Paragraph] = []
    for chain in _chains(below):
        paragraphs.append([lines[chain[0]]])
        for upper, lower in pairwise(chain):
            # A paragraph's last few words may have no tall letter.
            same_print = alike[upper, lower] or len(lines[lower].words) < 3
            if not (same_print and _wraps(paragraphs[-1], lines[lower])):
                paragraphs.append([])
            paragraphs[-1].append(lines[lower])
    return paragraphs


def sentence_starts(words: Sequence[Word]) -> Iterator[int]:
    yield 0
    for index, (word, following) in enumerate(pairwise(words), 1):
        ended = SENTENCE_END.search(word.text) and not ABBREVIATION.fullmatch(word.text)
        if ended and not following.text[0].islower():
            yield index


def _without_gaps(run: Run) -> Iterator[Run]:
    boxes = [word.box for word in run]
    widest = WIDEST_SPACE * max(min(box[2] - box[0], box[3] - box[1]) for box in boxes)
    # Only a line that stands on end has words above each other.
    longest = max(run, key=lambda word: len(word.text))
    left, top, right, bottom = longest.box
    level = len(longest.text) < 3 or right - left > bottom - top
    start = 0
    for index, (a, b) in enumerate(pairwise(boxes), 1):
        across, down = max(b[0] - a[2], a[0] - b[2]), max(b[1] - a[3], a[1] - b[3])
        if across > widest or down > (widest / 8 if level else widest):
            yield run[start:index]
            start = index
    yield run[start:]


def _chains(follows: np.ndarray) -> Iterator[list[int]]:
    """Links two items only if neither has another such neighbour, as a title over columns has."""
    only = follows & (follows.sum(1, keepdims=True) == 1) & (follows.sum(0) == 1)
    following = {int(item): int(follower) for item, follower in np.argwhere(only)}
    for first in sorted(set(range(len(follows))) - set(following.values())):
        chain = [first]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        yield chain


def _wraps(paragraph: Paragraph, line: Line) -> bool:
    """Whether the line's first word is there because the line above had no room for it."""
    last, first = paragraph[-1], line.words[0].box
    height = last.box[3] - last.box[1]
    margin = max(line.box[2], *(earlier.box[2] for earlier in paragraph[-3:]))
    indented = line.box[0] - last.box[0] > INDENT * height and SENTENCE_END.search(last.text)
    full = last.box[2] + min(first[2] - first[0], 8 * height) + 2 * height > margin
    # Short lines over each other are a table's cells or a list, unless a sentence runs on.
    narrow_prose = len(paragraph) > 1 or (line.text[0].isalpha() and not line.text[0].isupper())
    return full and not indented and len(last.text) >= (SHORT_LINE if narrow_prose else LONG_LINE)
