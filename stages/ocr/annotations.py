"""People's own reading of a page, in FUNSD's JSON or in ICDAR's lines of corners and text."""

import re
from itertools import accumulate
from typing import NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from cluster.listing import File
from stages.errors import Rejected
from stages.shards.pages import Word, around
from stages.sources.files import open_text, suffix

ICDAR_LINE = re.compile(r"\s*" + r"(-?\d+(?:\.\d+)?)\s*[,;\t]\s*" * 8 + "(.*)")
LARGEST_CHARACTERS = 1 << 24


class Annotated(NamedTuple):
    words: list[Word]
    label: str


class _Word(BaseModel):
    text: str
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class _Entity(_Word):
    label: str = ""
    words: list[_Word] = Field([])


class _Form(BaseModel):
    form: list[_Entity]


def read_annotations(file: File) -> list[Annotated]:
    """A region for each entity or line. One without text, such as a stamp, has an empty word."""
    with open_text(file) as stream:
        text = stream.read(LARGEST_CHARACTERS)
    try:
        if suffix(file.name) != "json":
            return [_line(line) for line in text.splitlines() if line.strip(",; \t")]
        return list(map(_entity, _Form.model_validate_json(text).form))
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    except ValueError as error:
        fault = str(error)
    raise Rejected("unreadable_annotation", f"{file.name}: {fault}")


def _entity(entity: _Entity) -> Annotated:
    words = [word for given in entity.words for word in _spread(given) if word.text]
    return Annotated(words or _spread(entity), entity.label.strip().lower())


def _line(line: str) -> Annotated:
    if not (match := ICDAR_LINE.match(line)):
        raise ValueError(f"a line is not eight numbers and a text: {line[:60]!r}")
    numbers = list(map(float, match.groups()[:8]))
    box = around((x, y, x, y) for x, y in zip(numbers[::2], numbers[1::2], strict=True))
    return Annotated(_spread(_Word.model_validate({"text": match[9], "box": box})), "")


def _spread(given: _Word) -> list[Word]:
    """Shares a box among its words, by their lengths."""
    texts, (left, top, right, bottom) = given.text.split() or [""], given.box
    ends = list(accumulate(len(text) + 1 for text in texts))
    if len(texts) == 1:
        return [Word(texts[0], given.box)]
    each = (right - left) / (ends[-1] - 1)
    return [
        Word(text, (left + each * (end - 1 - len(text)), top, left + each * (end - 1), bottom))
        for text, end in zip(texts, ends, strict=True)
    ]
