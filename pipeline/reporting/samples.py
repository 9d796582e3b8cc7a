"""What the page shows of a dataset: its funnel, examples of each rule, copies and histograms."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from pipeline.reporting.drawing import Chart, histogram
from stages.curate import RULES
from stages.shards.blocklist import FORGOTTEN
from stages.shards.dataset import Dataset, stored_images
from stages.shards.index import SCHEMA, Row, completed, from_parquet, to_rows
from stages.shards.summary import rejections_of

MOST_PARTS, MEASURED_ROWS = 50, 10_000
KEPT, PER_RULE, GROUPS, PER_GROUP, CLASSES, THUMBNAIL = 16, 4, 8, 4, 12, 192
Measure = Callable[[Row], float]


def _short_side(row: Row) -> float:
    return min(row.original_width, row.original_height)


def _aspect(row: Row) -> float:
    return max(row.original_width, row.original_height) / max(1, _short_side(row))


def _words(row: Row) -> float:
    return len(row.text.split())


def _score(row: Row) -> float:
    return row.match_score or 0


MARGINS: dict[str, Measure] = {
    **dict.fromkeys(("min_image_size", "too_small"), _short_side),
    **dict.fromkeys(("max_aspect_ratio", "too_narrow"), lambda row: -_aspect(row)),
    **dict.fromkeys(
        ("max_image_area", "too_large"), lambda r: -r.original_width * r.original_height
    ),
    **dict.fromkeys(("min_score", "top_share"), _score),
    "min_bytes": lambda row: row.size,
    "min_characters": lambda row: len(row.text),
    "max_characters": lambda row: -len(row.text),
    "min_words": _words,
    "max_words": lambda row: -_words(row),
}
"""By reason: a measure that is lowest for the kept samples that came nearest to being dropped."""


class Card(NamedTuple):
    row: Row
    picture: str
    """A data URL, or empty if no image is stored."""


class Rule(NamedTuple):
    reason: str
    dropped: int
    left: int
    examples: list[Card]
    kept: list[Card]


@dataclass(frozen=True)
class Samples:
    inputs: int
    kept: list[Card]
    rules: list[Rule]
    groups: list[tuple[int, list[Card]]]
    """The size of each group of copies, and some of them, kept ones first."""
    histograms: list[Chart]
    measured: int
    classes: list[tuple[str, int]]

    @property
    def cards(self) -> list[Card]:
        by_rule = (card for rule in self.rules for card in (*rule.examples, *rule.kept))
        return [*self.kept, *by_rule, *(card for _, cards in self.groups for card in cards)]


def samples_of(dataset: Dataset) -> Samples:
    """From the first parts of its index, whose order is as good as random."""
    read = [name for name in SCHEMA.names if name != "layout"]
    files = dataset.output.files[:MOST_PARTS]
    table = pa.concat_tables(
        completed(from_parquet(dataset.storage.read(f.path), read)) for f in files
    )

    def having(column: str, value: str, most: int) -> list[Row]:
        return to_rows(table.filter(pc.equal(table[column], value))[:most])

    def cards(rows: Sequence[Row]) -> list[Card]:
        return [Card(row, _thumbnail(dataset, row)) for row in rows]

    kept, counts = having("reason", "", MEASURED_ROWS), rejections_of(dataset.output.metrics)
    inputs = left = len(dataset) + sum(counts.values())
    rules: list[Rule] = []
    for reason in sorted(counts, key=lambda reason: RULES.index(reason) if reason in RULES else -1):
        left -= counts[reason]
        examples = [] if reason == FORGOTTEN else having("reason", reason, PER_RULE)
        passed = _passing(reason, kept, skipped=KEPT + PER_RULE * len(rules))
        rules.append(Rule(reason, counts[reason], left, cards(examples), cards(passed[:PER_RULE])))
    sizes = Counter(filter(None, table["copy_of"].to_pylist())).most_common(GROUPS)
    groups = [
        (size, cards(sorted(having("copy_of", best, size), key=lambda row: row.reason)[:PER_GROUP]))
        for best, size in sizes
        if size > 1
    ]
    classes = Counter(name for row in kept for name in row.classes).most_common(CLASSES)
    return Samples(inputs, cards(kept[:KEPT]), rules, groups, _histograms(kept), len(kept), classes)


def _passing(reason: str, kept: list[Row], skipped: int) -> list[Row]:
    """Those nearest to a rule's limit if it has one, or else some that the page has not shown."""
    if reason in MARGINS:
        return sorted(kept, key=MARGINS[reason])
    return (kept[skipped:] or kept) if reason in RULES else []


def _histograms(kept: Sequence[Row]) -> list[Chart]:
    measures = {
        "Short side of the original, in pixels": list(map(_short_side, kept)),
        "Aspect ratio": list(map(_aspect, kept)),
        "Words": list(map(_words, kept)),
        "Match of image and caption": [_score(row) for row in kept if row.match_score is not None],
    }
    return [histogram(title, values) for title, values in measures.items() if len(set(values)) > 1]


def _thumbnail(dataset: Dataset, row: Row) -> str:
    is_stored = row.tar and dataset.storage.exists(row.tar)
    data = next(stored_images(dataset.storage, [row])) if is_stored else None
    if not data:
        return ""
    image, buffer = Image.open(io.BytesIO(data)), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
