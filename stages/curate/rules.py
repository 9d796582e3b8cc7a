"""The rules that need nothing but a sample's own row. Each rejects under its setting's name."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from cluster.storage import Storage
from stages.corpus.rows import is_open, mask_of, rejecting
from stages.curate import words
from stages.curate.captions import Captions, Test, count_words, with_texts, without_texts
from stages.curate.conditions import Condition
from stages.curate.functions import Function, Sample
from stages.curate.rewriting import rewritten
from stages.curate.stage import Curate
from stages.errors import SettingsError, suggest
from stages.shards.dataset import Dataset
from stages.shards.index import SCHEMA, to_rows
from stages.shards.tar import own_columns

SIZE_SETTINGS = {
    "too_small": "min_image_size",
    "too_large": "max_image_area",
    "too_narrow": "max_aspect_ratio",
}


@dataclass(frozen=True)
class Rules:
    stage: Curate
    storage: Storage
    blocked_words: Sequence[str]

    def __call__(self, block: pa.Table) -> pa.Table:
        """The cheapest first."""
        stage, block = self.stage, with_texts(block)
        block = self._by_size(rewritten(block, stage) if stage.rewrites else block)
        for text in stage.where:
            condition = Condition.parse(text)
            cells = column_of(without_texts(block), condition.column)
            block = rejecting(block, ~np.array(list(map(condition.holds, cells))), "where", text)
        if stage.max_captions:
            counts = np.asarray(pc.list_value_length(block["texts"]))
            block = rejecting(block, counts > stage.max_captions, "max_captions")
        for reason, test in self._caption_tests():
            captions = Captions.of(block)
            block = captions.dropping(captions.failing(test), reason)
        return self._by_function(block, stage.keep_if) if stage.keep_if else block

    def _by_size(self, block: pa.Table) -> pa.Table:
        if any(getattr(self.stage, setting) for setting in SIZE_SETTINGS.values()):
            sides = (block[name].to_pylist() for name in ("original_width", "original_height"))
            faults = np.array(list(map(self.stage.fault, *sides)))
            for fault, setting in SIZE_SETTINGS.items():
                block = rejecting(block, faults == fault, setting)
        return rejecting(block, np.asarray(block["size"]) < self.stage.min_bytes, "min_bytes")

    def _caption_tests(self) -> Iterator[tuple[str, Test]]:
        stage = self.stage
        tests: dict[str, Test] = {
            "drop_file_names": words.is_a_file_name,
            "drop_boilerplate": words.is_boilerplate,
            "min_characters": lambda texts: pc.less(pc.utf8_length(texts), stage.min_characters),
            "max_characters": lambda texts: pc.greater(pc.utf8_length(texts), stage.max_characters),
            "min_words": lambda texts: count_words(texts) < stage.min_words,
            "max_words": lambda texts: count_words(texts) > (stage.max_words or 0),
        }
        yield from ((setting, test) for setting, test in tests.items() if getattr(stage, setting))
        if self.blocked_words:
            yield "blocked_words", partial(words.has_any_of, self.blocked_words)
        if stage.language and "any" not in stage.language:
            yield "language", partial(words.is_in_none_of, stage.language)

    def _by_function(self, block: pa.Table, function: Function) -> pa.Table:
        keep, places, refused = function.load(), np.flatnonzero(is_open(block)), []
        for row in to_rows(without_texts(block).take(places)):
            sample = Sample(own_columns(row, taken=row._fields) | row._asdict())
            sample.storage = self.storage
            refused.append(not keep(sample))
        return rejecting(block, mask_of(places[np.array(refused, bool)], len(block)), "keep_if")


def column_of(block: pa.Table, name: str) -> list[object]:
    """Of the index, or else a kept one. It is empty for an input that does not keep it."""
    if name in SCHEMA.names:
        return block[name].to_pylist()
    rows = [from_json(own or "{}") for own in block["columns"].to_pylist()]
    column = _kept_column(name, {column for row in rows for column in row})
    return [row.get(column) for row in rows]


def check_columns(stage: Curate, inputs: Sequence[Dataset]) -> None:
    kept = {name for dataset in inputs for cells in dataset.first_cells() for name in cells}
    named = [("where", Condition.parse(text).column) for text in stage.where]
    for setting, name in [*named, ("split_by", stage.split_by)]:
        if name and name not in SCHEMA.names and not _kept_column(name, kept):
            remedy = f"{suggest(name, [*sorted(kept), *SCHEMA.names])} Or list it in keep_columns."
            raise SettingsError(f"The samples have no column {name}. {remedy}", setting)


def _kept_column(name: str, kept: Collection[str]) -> str | None:
    """In any letter case. `own_NAME` tells one from a column of the index."""
    names = {alias.lower(): own for own in kept for alias in (f"own_{own}", own)}
    return name if name in kept else names.get(name.lower())
