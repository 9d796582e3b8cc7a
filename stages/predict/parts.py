"""Writes one part of the `predict` stage's table, and of its index."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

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


def id_types(stage: Predict, dataset: Dataset) -> dict[str, pa.DataType]:
    """Whole numbers stay numbers, and anything else is text, so that all parts agree."""
    cells = dataset.first_cells()
    kept = list(dict.fromkeys(name for own in cells for name in own))
    for name in stage.id_columns:
        if name not in kept:
            remedy = suggest(name, kept) if kept else "List it under keep_columns where it is read."
            raise SettingsError(f"The samples have no column {name}. {remedy}", "id_columns")
    return {
        name: pa.int64() if all(_is_an_int64(own.get(name)) for own in cells) else pa.string()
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

        errors = [
            Rejected(row.reason, row.detail).summary if row.reason else None for row in answered
        ]
        ours = {name: asked[name] for name in ("key", "source", "page")}
        ours |= {name: answers[name] for name in ANSWERS.names} | {
            "error": pa.array(errors, pa.string())
        }
        table = pa.table(self._id_columns(rows) | {name: ours[name] for name in self.columns})
        storage, format = self.memo.storage, self.stage.format
        written = storage.write(
            f"{self.folder}/predictions-{number:05}.{format}", encoded(table, format)
        )
        return write_part(
            storage, f"{self.folder}/index-{number:05}.parquet", to_table(answered)
        ), written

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
            elif not all(cell is None or _is_an_int64(cell) for cell in cells):
                message = f"{name} mixes whole numbers with other values; leave it out."
                raise SettingsError(message, "id_columns")
            columns[f"own_{name}" if name in self.columns else name] = pa.array(cells, kind)
        return columns


def _is_an_int64(cell: object) -> bool:
    return type(cell) is int and abs(cell) < 2**63
