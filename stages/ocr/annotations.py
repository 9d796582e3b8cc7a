"""People's own reading of a page, in FUNSD's JSON or in ICDAR's lines of corners and text."""

import re
from itertools import accumulate
from typing import NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from cluster.listing import File
from stages.errors import Rejected
from stages.shards.pages import Box, Word, around
from stages.sources.files import is_text, open_text, suffix

ICDAR_LINE = re.compile(r"\s*" + r'"?(-?\d+(?:\.\d+)?)"?\s*[,;\t]\s*' * 8 + "(.*)")
QUOTED = re.compile(r'"((?:[^"]|"")*)"[,;\s]*')
IGNORED = "###"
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


def read_annotations(file: File, size: tuple[float, float]) -> list[Annotated]:
    """A region for each entity or line. One without text, such as a stamp, has an empty word."""
    try:
        with open_text(file) as stream:
            text = stream.read(LARGEST_CHARACTERS)
        if not is_text(text):
            raise ValueError("it is not UTF-8 text; save it as UTF-8")
        if suffix(file.name) == "json":
            regions = list(map(_entity, _Form.model_validate_json(text).form))
        else:
            lines = (line for line in text.splitlines() if line.strip(',; \t"'))
            regions = [_line(line, suffix(file.name) == "csv") for line in lines]
        _check_boxes([word.box for region in regions for word in region.words], size)
        return [region for region in regions if region.words[0].text != IGNORED]
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    except (ValueError, FileNotFoundError, PermissionError) as error:
        fault = str(error)
    raise Rejected("unreadable_annotation", f"{file.name}: {fault}")


def _check_boxes(boxes: list[Box], size: tuple[float, float]) -> None:
    shares = boxes and max(around(boxes)) <= 1
    for x0, y0, x1, y1 in boxes:
        if shares or x1 < max(0, x0) or y1 < max(0, y0) or x0 > size[0] or y0 > size[1]:
            rule = f"left, top, right and bottom in the image's {size[0]} x {size[1]} pixels"
            raise ValueError(f"the box {x0:g}, {y0:g}, {x1:g}, {y1:g} is not {rule}")


def _entity(entity: _Entity) -> Annotated:
    words = [word for given in entity.words for word in _spread(given) if word.text]
    return Annotated(words or _spread(entity), entity.label.strip().lower())


def _line(line: str, quoting: bool) -> Annotated:
    if not (match := ICDAR_LINE.match(line)):
        raise ValueError(f"a line is not eight numbers and a text: {line[:60]!r}")
    numbers = list(map(float, match.groups()[:8]))
    box = around((x, y, x, y) for x, y in zip(numbers[::2], numbers[1::2], strict=True))
    quoted = quoting and QUOTED.fullmatch(match[9])
    text = quoted[1].replace('""', '"') if quoted else match[9]
    return Annotated(_spread(_Word.model_validate({"text": text, "box": box})), "")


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
