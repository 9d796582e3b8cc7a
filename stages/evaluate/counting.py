"""Scores and pictures from counts of answers."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from stages.events import Artifact

if TYPE_CHECKING:
    from stages.evaluate.trial import Trial

MOST_DRAWN_CLASSES = 2000
Pairs = Counter[tuple[str, str]]
"""How often each true class got each answer."""


def precision_recall_f1(shared: float, found: float, true: float) -> tuple[float, float, float]:
    return shared / max(1, found), shared / max(1, true), 2 * shared / max(1, found + true)


def recalls_of(pairs: Pairs) -> dict[str, float]:
    totals = Counter[str]()
    for (true, _), count in pairs.items():
        totals[true] += count
    return {name: pairs[name, name] / totals[name] for name in sorted(totals)}


def log_confusion(
    trial: "Trial", task: str, pairs: Pairs, recalls: Mapping[str, float] | None = None
) -> None:
    from stages.figures import confusion_matrix

    predicted: dict[str, dict[str, int]] = {}
    for (true, guess), count in pairs.most_common():
        predicted.setdefault(true, {})[guess] = count
    table = {
        name: {"recall": recall, "predicted": predicted.get(name, {})}
        for name, recall in (recalls or recalls_of(pairs)).items()
    }
    trial.log(Artifact(f"{task}/confusion.json", json.dumps(table, indent=1).encode()))
    if len(classes := sorted({*table, *(guess for _, guess in pairs)})) <= MOST_DRAWN_CLASSES:
        counts = np.array([[pairs[true, guess] for guess in classes] for true in classes])
        trial.log(Artifact(f"{task}/confusion.png", confusion_matrix(counts, classes)))
