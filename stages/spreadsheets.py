"""CSV that a spreadsheet opens as it was meant."""

import codecs
import csv
import io
from collections.abc import Iterable
from typing import IO

from pydantic_core import to_json

FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r")


class CsvWriter:
    """Starts with the mark that makes Excel read UTF-8. No text is taken for a formula."""

    def __init__(self, file: IO[bytes], columns: Iterable[str]) -> None:
        self._file = file
        file.write(codecs.BOM_UTF8)
        self.write([columns])

    def write(self, rows: Iterable[Iterable[object]]) -> None:
        lines = io.StringIO()
        csv.writer(lines).writerows(map(_as_text, row) for row in rows)
        self._file.write(lines.getvalue().encode(errors="replace"))


def _as_text(cell: object) -> object:
    if isinstance(cell, list | dict):
        return to_json(cell).decode()
    is_a_formula = isinstance(cell, str) and (cell.lstrip(" ").startswith(FORMULA_MARKS))
    return f"'{cell}" if is_a_formula else cell
