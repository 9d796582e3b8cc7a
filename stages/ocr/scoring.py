"""How closely found words match true ones. Letter case counts only where the truth has both."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein
from scipy.sparse import bmat, coo_array
from scipy.sparse.csgraph import connected_components

from stages.evaluate.counting import precision_recall_f1
from stages.ocr.geometry import areas, overlaps
from stages.shards.pages import Word

LEAST_OVERLAP = 0.5


def count_matches(found: Sequence[Word], true: Sequence[Word]) -> Counter[str]:
    """Of one page, with both in the same pixels. Counts of several pages can be added."""
    true = [word for word in true if word.text]
    if "".join(word.text for word in true).isupper():
        found = [word._replace(text=word.text.upper()) for word in found]
    ours, theirs = ([word.box for word in words] for words in (found, true))
    shared = overlaps(ours, theirs)
    unions = areas(ours)[:, None] + areas(theirs) - shared
    close = np.argwhere(shared >= LEAST_OVERLAP * unions).tolist()
    placed = [(i, j) for i, j in close if found[i].text == true[j].text]
    bags = [Counter(word.text for word in words) for words in (found, true)]
    return Counter(
        found=len(found),
        true=len(true),
        same_word=(bags[0] & bags[1]).total(),
        same_box=min(len({i for i, _ in placed}), len({j for _, j in placed})),
        characters=sum(len(word.text) for word in true),
        edits=_edits(found, true, shared > 0),
    )


def scores_of(counts: Counter[str]) -> dict[str, float]:
    return {
        "word_f1": precision_recall_f1(counts["same_word"], counts["found"], counts["true"])[2],
        "character_error": counts["edits"] / max(1, counts["characters"]),
        "box_f1": precision_recall_f1(counts["same_box"], counts["found"], counts["true"])[2],
    }


def _edits(found: Sequence[Word], true: Sequence[Word], touching: np.ndarray) -> int:
    """Within each group of words that lie on each other, so neither order nor spaces count."""
    words = [*found, *true]
    if not found or not true:
        return sum(len(word.text) for word in words)
    middles = np.array([(word.box[1] + word.box[3]) / 2 for word in words])
    heights = np.array([word.box[3] - word.box[1] for word in words])
    apart = abs(middles[: len(found), None] - middles[len(found) :])
    links = coo_array(touching & (apart < heights[len(found) :] / 2))
    count, groups = connected_components(bmat([[None, links], [links.T, None]]))
    texts = [["", ""] for _ in range(count)]
    for index in sorted(range(len(words)), key=lambda index: words[index].box[0]):
        texts[groups[index]][index >= len(found)] += words[index].text
    return sum(Levenshtein.distance(ours, theirs) for ours, theirs in texts)
