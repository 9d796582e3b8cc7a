"""Conditions on a column, written as `similarity >= 0.3` or `licence in [cc0, cc-by]`."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from stages.errors import SettingsError
from stages.settings import listed_items

SHAPE = re.compile(
    r"\s*(.+?)\s*(<=|>=|==|!=|<|>|=|\snot in\s|\sin\s|\scontains\s)\s*(.+?)\s*", re.S
)
ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Condition(NamedTuple):
    column: str
    test: str
    values: tuple[float | str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := SHAPE.fullmatch(text)):
            raise ValueError(f"{text!r} is no condition; write one such as `width >= 200`")
        column, test, value = found[1].strip("'\""), found[2].strip(), found[3]
        if test == "contains":
            return cls(column, test, (value.strip("'\"").casefold(),))
        if test.endswith("in"):
            if not (value.startswith("[") and value.endswith("]")):
                raise ValueError(f'{text!r} needs a list; quote it whole, as "a {test} [b, c]"')
            return cls(column, test, tuple(map(_comparable, listed_items(value[1:-1]))))
        if SHAPE.fullmatch(value) and re.search(r"\s(and|or)\s", value, re.I):
            raise ValueError(f"{text!r} has two conditions; list each by itself")
        return cls(column, test, (_comparable(value.strip("'\"")),))

    def holds(self, cell: object) -> bool:
        """For a list, whether it holds for any item. `!=` and `not in` must hold for all."""
        items = [item for item in (cell if isinstance(cell, list) else [cell]) if item is not None]
        if self.test == "contains":
            return any(str(self.values[0]) in str(item).casefold() for item in items)
        cells = [_comparable(item) for item in items]
        if self.test in ORDERS:
            return any(self._in_order(own) for own in cells if own != "")
        return any(own in self.values for own in cells or [""]) != (self.test in ("!=", "not in"))

    def _in_order(self, cell: float | str) -> bool:
        bound = self.values[0]
        if type(cell) is not type(bound):
            message = f"{self.column} holds {cell!r}, which cannot be compared with {bound!r}."
            raise SettingsError(message, "where")
        return ORDERS[self.test](cell, bound)


def _comparable(cell: object) -> float | str:
    """A table's cells may be text whatever they mean, so each is a number if it reads as one."""
    text = str(cell).strip().casefold()
    if re.fullmatch(r"-?\d{16,}", text):
        return text  # An id, whose last digits a float would lose.
    try:
        return float(text)
    except ValueError:
        return text
