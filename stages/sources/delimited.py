"""CSV, TSV and their kin, as people really save them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

DELIMITERS = "\t;|,"  # Of two that fit equally well, the one that is rarer in prose wins.
LINES_PER_ROW = 200
PATH_LIKE = re.compile(r"\s*(?=\S*\.)\S*/\S+\s*")

IsValue = Callable[[str], bool]
"""Tells cells that are certainly data, such as a URL, from headings and prose."""


class Layout(NamedTuple):
    delimiter: str
    header: Sequence[str]
    """Empty if there is none."""
    width: int
    first_line: int
    """The number of the line after the title and the header."""


def find_layout(lines: Sequence[str], is_heading: IsValue, is_value: IsValue, bare: bool) -> Layout:
    """Works out the separator and the header from the start of a file.

    A `bare` file, such as a .txt list, has only tabs between its cells unless a header shows more.
    """
    tries = {mark: list(split_rows(lines, mark, is_value)) for mark in DELIMITERS}

    headed = [
        (sum(map(is_heading, cells)), len(cells), -number, mark, cells)
        for mark, rows in tries.items()
        for number, cells in _before_values(rows, is_value)
    ]
    hits, _, before, mark, header = max(headed, default=(0, 0, 0, "", []))
    if hits:
        # A header's last columns may be unnamed.
        below = [row for row in tries[mark] if row[0] > -before]
        unnamed = min(lines[-before - 1].count(mark) + 1, _usual_width(below)) - len(header)
        header = [*header, *[""] * unnamed]
        return Layout(mark if len(header) > 1 else ",", header, len(header), 1 - before)

    mark = "\t" if bare else max(DELIMITERS, key=lambda mark: _regularity(tries[mark]))
    rows = tries[mark]
    width = _usual_width(rows) if _regularity(rows) >= 0.5 else 1
    # With no known heading to go by, a mistyped address must not pass for a title or a header.
    leading = _before_values(rows, lambda cell: is_value(cell) or bool(PATH_LIKE.fullmatch(cell)))
    candidates = [(number, cells) for number, cells in leading if len(cells) == width]
    if len(leading) == len(rows):
        del candidates[1:]  # Nothing is certainly data, so the first full row is the header.
    if candidates:
        number, header = candidates[-1]
        return Layout(mark, header, width, number + 1)
    return Layout(mark, (), width, rows[len(leading)][0] if len(leading) < len(rows) else 1)


def split_rows(
    lines: Iterable[str], delimiter: str, is_value: IsValue
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its first line and no trailing empty cells.

    A quote that does not open a well-formed cell is taken as text, where the csv module would
    swallow the rows that follow it.
    """
    numbered = enumerate(lines, 1)
    ahead: deque[tuple[int, str]] = deque()

    def following() -> Iterator[str]:
        yield from [line for _, line in ahead]
        for item in islice(numbered, max(0, LINES_PER_ROW - len(ahead))):
            ahead.append(item)
            yield item[1]

    while item := ahead.popleft() if ahead else next(numbered, None):
        number, line = item
        cells = line.split(delimiter)
        if '"' in line:
            lines_of_row = chain([line], following())
            reader = csv.reader(
                lines_of_row, delimiter=delimiter, skipinitialspace=True, strict=True
            )
            try:
                quoted = next(reader)
            except csv.Error:
                quoted = None
            several = quoted is not None and reader.line_num > 1
            if quoted is not None and not (
                several and _are_rows(cells, ahead[0][1].split(delimiter), is_value)
            ):
                cells = quoted
                for _ in range(reader.line_num - 1):
                    ahead.popleft()
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _are_rows(first: Sequence[str], second: Sequence[str], is_value: IsValue) -> bool:
    """Whether two lines have data in the same place, counted from either end."""
    pairs = [*zip(first, second, strict=False), (first[-1], second[-1])]
    return len(second) > 1 and any(is_value(a) and is_value(b) for a, b in pairs)


def _before_values(
    rows: Sequence[tuple[int, list[str]]], is_value: IsValue
) -> Sequence[tuple[int, list[str]]]:
    found = (index for index, (_, cells) in enumerate(rows) if any(map(is_value, cells)))
    return rows[: next(found, len(rows))]


def _usual_width(rows: Sequence[tuple[int, list[str]]]) -> int:
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return min(widths, key=lambda width: (-widths[width], width), default=1)


def _regularity(rows: Sequence[tuple[int, list[str]]]) -> float:
    """The share of rows that the delimiter cuts into the usual number of cells."""
    width = _usual_width(rows)
    return sum(len(cells) == width for _, cells in rows) / len(rows) if width > 1 else 0
