"""What a page adds to a sample: its words, lines and regions, in reading order."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from pydantic_core import from_json

Box = Sequence[float]
"""Left, top, right and bottom."""


class Word(NamedTuple):
    text: str
    box: Box
    confidence: float = 1.0


class Part(TypedDict):
    """A word, a line or a region, as it is stored."""

    text: str
    box: list[int]
    confidence: float
    words: NotRequired[list[int]]
    """Of a line or a region: where its words start and stop in the page's list."""
    label: NotRequired[str]


class Layout(TypedDict):
    pages: int
    """How many the document has."""
    read_by: str
    rotation: float
    """The clockwise degrees by which the page was turned upright."""
    to_original: list[list[float]]
    """An affine matrix from the stored image to the page as it was, in its pixels or points."""
    unread: list[list[int]]
    """The boxes of lines that were seen but could not be read."""
    words: list[Part]
    lines: list[Part]
    regions: list[Part]


def layout_of(stored: str) -> Layout:
    fields: Any = from_json(stored)
    return fields


def text_of(layout: Layout) -> str:
    """A line for each line, and an empty one before each that starts a region."""
    starts = {region["words"][0] for region in layout["regions"]}
    lines = ("\n" * (line["words"][0] in starts) + line["text"] for line in layout["lines"])
    return "\n".join(lines).strip()


def around(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)
