"""Writes one part of the `predict` stage's table, and of its index."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from cluster.storage import Stored
from stages.errors import Rejected, SettingsError, suggest
from stages.predict.stage import Predict
from stages.predict.tables import ANSWERS, encoded
from stages.shards.blocklist import FORGOTTEN
from stages.shards.dataset import Dataset
from stages.shards.index import Row, to_table
from stages.shards.memo import Memo
from stages.shards.summary import Part
from stages.shards.writer import write_part
from stages.sources.entry import as_columns


def integer_columns(section: Dataset) -> dict[str, bool]:
    """Each kept column, with whether all its values are whole numbers."""
    found: dict[str, bool] = {}
    for row in section.all_rows(["columns"]):
        for name, cell in from_json(row.columns or "{}").items():
            is_whole = cell is None or (type(cell) is int and abs(cell) < 2**63)
            found[name] = found.get(name, True) and is_whole
    return found


def id_types(stage: Predict, sections: Sequence[Mapping[str, bool]]) -> dict[str, pa.DataType]:
    """Whole numbers stay numbers, and anything else is text, so that all parts agree."""
    kept = list(dict.fromkeys(name for own in sections for name in own))
    for name in stage.id_columns:
        if name not in kept:
            remedy = suggest(name, kept) if kept else "List it under keep_columns where it is read."
            raise SettingsError(f"The samples have no column {name}. {remedy}", "id_columns")
    return {
        name: pa.int64() if all(own.get(name, True) for own in sections) else pa.string()
        for name in stage.id_columns or kept
    }


@dataclass(frozen=True)
class PartWriter:
    stage: Predict
    memo: Memo
    folder: str
    ids: Mapping[str, pa.DataType]
    columns: Sequence[str]
    """Ours, of which a table has those that its task fills."""

    def __call__(self, item: tuple[int, Dataset]) -> tuple[Part, Stored]:
        number, dataset = item
        inputs = (row for row in dataset.all_rows() if dataset.split in (None, row.split))
        rows = [row for row in inputs if row.reason != FORGOTTEN]
        asked = to_table([row._replace(sha256="") if row.reason else row for row in rows])
        found = self.memo.look_up(asked)
        answers = pa.table(found.flatten(), ANSWERS.names)
        brief = answers.select(["caption", "label", "score", "error"]).to_pylist()
        answered = list(map(self._with_answer, rows, found.is_valid().to_pylist(), brief))

        faults = (Rejected(row.reason, row.detail).summary or None for row in answered)
        ours = {name: asked[name] for name in ("key", "source", "page")}
        ours |= {name: answers[name] for name in ANSWERS.names}
        ours["error"] = pa.array(faults, pa.string())
        table = pa.table(self._id_columns(rows) | {name: ours[name] for name in self.columns})
        storage, format = self.memo.storage, self.stage.format
        part = write_part(storage, f"{self.folder}/index-{number:05}.parquet", to_table(answered))
        name = f"{self.folder}/predictions-{number:05}.{format}"
        return part, storage.write(name, encoded(table, format))

    def _with_answer(self, row: Row, is_known: bool, answer: dict[str, Any]) -> Row:
        if row.reason:
            return row
        if not is_known or answer["error"]:
            fault = answer["error"] or "damaged_image: `verify --repair` rebuilds it"
            reason, _, detail = fault.partition(": ")
            return row._replace(reason=reason, detail=detail)
        if (caption := answer["caption"]) is not None:
            own = [*(row.captions or [row.text])] if self.stage.captions == "add" else []
            captions = list(dict.fromkeys(filter(None, [*own, caption])))
            written = row.original_captions or row.captions
            return row._replace(
                text=(captions or [""])[0], captions=captions, original_captions=written
            )
        added = {
            f"predicted_{name}": answer[name]
            for name in ("label", "score")
            if answer[name] is not None
        }
        return (
            row._replace(columns=as_columns(json.loads(row.columns or "{}") | added))
            if added
            else row
        )

    def _id_columns(self, rows: Sequence[Row]) -> dict[str, pa.Array]:
        kept, columns = [json.loads(row.columns or "{}") for row in rows], {}
        for name, kind in self.ids.items():
            cells = [own.get(name) for own in kept]
            if kind == pa.string():
                cells = [c if c is None or isinstance(c, str) else json.dumps(c) for c in cells]
            columns[f"own_{name}" if name in self.columns else name] = pa.array(cells, kind)
        return columns
