"""From labels as people write them to plain class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping

from stages.settings import listed_items

LEVEL = " > "
NUMBERING = re.compile(r"^(n\d{8}[-_. ]+|\d+[.)]\s*|0\d+[-_ ]+)(?=[^\W\d_])")
WORD_START = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")


def class_name(label: str, names: Mapping[str, str], whole: bool = False) -> str:
    """`002.Golden_Retriever` gives `golden retriever`; the levels of a path stay apart.

    A `whole` name keeps its numbering and what follows a comma.
    """
    path = named(label, names) or ">".join(
        named(level.strip(), names) or level for level in label.split(">")
    )
    levels = (level if whole else _shortened(level) for level in path.split(">"))
    return LEVEL.join(filter(None, map(_plain, levels)))


def is_id(label: str) -> bool:
    return label.removeprefix("n").isdecimal()


def named(label: str, names: Mapping[str, str]) -> str | None:
    """The folder `007` is the class 7."""
    return names.get(label) or names.get(label.lstrip("0") or "0")


def words_of(classes: Collection[str]) -> list[str]:
    """The names to put in a caption: each level of each class, once."""
    return list(dict.fromkeys(level for name in classes for level in name.split(LEVEL)))


def split_cell(cell: str, separators: str) -> list[str]:
    """The labels in a cell, which may also hold a list as Python or JSON prints it."""
    if cell.startswith("[") and cell.endswith("]"):
        labels = listed_items(cell[1:-1])
    else:
        labels = re.split(f"[{re.escape(separators)}]", cell) if separators else [cell]
    # pandas writes whole numbers as floats once a cell is empty.
    return [re.sub(r"^(\d+)\.0$", r"\1", label.strip()) for label in labels if label.strip()]


def commas_separate(cells: Collection[str]) -> bool:
    """Tells "cat, dog" from "tench, Tinca tinca": only labels recur in other company."""
    lists = [frozenset(split_cell(cell.casefold(), ",")) for cell in cells]
    uses = Counter(label for labels in set(lists) for label in labels)
    several = [labels for labels in lists if len(labels) > 1]
    return sum(any(uses[label] > 1 for label in labels) for labels in several) > len(several) / 2


def _shortened(name: str) -> str:
    if "&" not in name:  # "Food, Beverages & Tobacco" is one name, not a list of synonyms.
        name = re.split(r",(?!\d)", name)[0]
    return NUMBERING.sub("", name.strip())


def _plain(name: str) -> str:
    name = WORD_START.sub(" ", unicodedata.normalize("NFC", name))
    name = re.sub(r"_|(?<=[^\W\d]{2})-(?=\w)", " ", name)  # "t-shirt" and "747-400" keep theirs.
    return " ".join(name.lower().split())
