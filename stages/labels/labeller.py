from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from stages.labels.names import class_name, is_id, named, split_cell
from stages.labels.prompts import caption

if TYPE_CHECKING:
    from stages.shards.index import Row


class Labeller:
    """Gives a row its labels, its classes and a caption."""

    def __init__(self, separators: str, names: Mapping[str, str], prompts: Sequence[str]) -> None:
        self.separators, self.names, self.prompts = separators, names, prompts
        self.class_of = cache(partial(class_name, names=names))

    def __call__(self, row: "Row", cells: Iterable[str]) -> "Row":
        labels = sorted({label for cell in cells for label in split_cell(cell, self.separators)})
        classes = sorted(set(filter(None, map(self.class_of, labels))))
        if not classes:
            return row._replace(reason="no_label")
        for label in labels if self.names else ():
            if is_id(label) and not named(label, self.names):
                return row._replace(reason="unnamed_label", detail=f"names lacks {label}")
        text = caption(row.key, classes, self.prompts)
        return row._replace(text=text, labels=labels, classes=classes)
