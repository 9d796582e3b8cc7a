from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from stages.labels.names import class_name, is_id, named, split_cell
from stages.labels.prompts import caption

if TYPE_CHECKING:
    from stages.shards.index import Row


class Labeller:
    """Gives a row its labels, its classes and a caption."""

    def __init__(
        self,
        cells: Iterable[str],
        separators: str,
        names: Mapping[str, str],
        prompts: Sequence[str],
    ) -> None:
        self.separators, self.names, self.prompts = separators, names, prompts
        labels = {label for cell in cells for label in split_cell(cell, separators)}
        pairs = {
            label: (class_name(label, names), class_name(label, names, whole=True))
            for label in labels
        }
        # "Shirts, Men" and "Shirts, Women" must not both become "shirts".
        uses = Counter(short for short, whole in set(pairs.values()) if short != whole)
        self.classes = {
            label: whole if uses[short] > 1 else short for label, (short, whole) in pairs.items()
        }

    def __call__(self, row: "Row", cells: Iterable[str]) -> "Row":
        labels = sorted({label for cell in cells for label in split_cell(cell, self.separators)})
        classes = sorted(set(filter(None, map(self.classes.__getitem__, labels))))
        if not classes:
            return row._replace(reason="no_label")
        for label in labels if self.names else ():
            if is_id(label) and not named(label, self.names):
                return row._replace(reason="unnamed_label", detail=f"names lacks {label}")
        text = caption(row.key, classes, self.prompts)
        return row._replace(text=text, labels=labels, classes=classes)
