"""Compares the words that were read with those that people wrote down for the same pages."""

from collections import Counter

import numpy as np
from pydantic_core import to_json

from cluster.errors import Failure
from stages.evaluate.trial import Trial
from stages.events import Artifact
from stages.ocr.geometry import moved_runs
from stages.ocr.scoring import count_matches, scores_of
from stages.shards.dataset import Dataset
from stages.shards.index import Row
from stages.shards.pages import Word, layout_of

WORST_PAGES = 100


def ocr_quality(trial: Trial) -> dict[str, float]:
    counts = compared(trial.dataset, trial.truth)
    by_page = [{"source": source} | scores_of(own) for source, own in counts.items()]
    worst = sorted(by_page, key=lambda page: page["word_f1"])[:WORST_PAGES]
    listed = {page["source"] for page in worst}
    keys = [row.key for row in trial.dataset.all_rows() if row.source in listed]
    trial.log(Artifact("ocr_quality/worst_pages.json", to_json(worst, indent=1), keys))
    return scores_of(sum(counts.values(), Counter[str]())) | {"pages": len(counts)}


def compared(read: Dataset, truth: Dataset) -> dict[str, Counter[str]]:
    """By page. One that was rejected counts as one on which nothing was read."""
    true = {row.source: row for row in truth.rows()}
    # The two steps' sources may start at different depths, so a unique end of a path is enough.
    ends = Counter(end for source in true for end in _ends(source))
    read_ends = Counter(
        end for source in {row.source for row in read.all_rows()} for end in _ends(source)
    )
    by_end = {end: row for source, row in true.items() for end in _ends(source) if ends[end] == 1}
    counts = {}
    for row in read.all_rows():
        unique = (end for end in _ends(row.source) if end in by_end and read_ends[end] == 1)
        other = true.get(row.source) or by_end.get(next(unique, ""))
        if other and read.split in (None, row.split) and other.page == (row.page or 1):
            counts[row.source] = count_matches(words_of(row), words_of(other))
    if not counts:
        raise Failure("`truth` has none of these pages; give it the same images, with annotations.")
    return counts


def _ends(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def words_of(row: Row) -> list[Word]:
    """In the pixels of the page as it was."""
    if not row.layout:
        return []
    layout = layout_of(row.layout)
    words = [Word(word["text"], word["box"]) for word in layout["words"]]
    return list(moved_runs([words], np.array(layout["to_original"]))[0])
