"""What MLflow loads. Logged models name this module, so it must keep its name."""

import base64
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pandas as pd
from mlflow import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, Object, Property

from stages.errors import SettingsError

_SCORED: dict[str, Any] = {"label": "string", "score": "double"}
_REGION = {"text": "string", "box": Array("long"), **_SCORED}
_ANSWER = {
    "source": "string",
    "page": "long",
    "caption": "string",
    **_SCORED,
    "embedding": Array("double"),
    "regions": Array(Object([Property(name, kind) for name, kind in _REGION.items()])),
    "error": "string",
}
SIGNATURE = ModelSignature(
    inputs=Schema(
        [ColSpec("string", "image", required=False), ColSpec("string", "text", required=False)]
    ),
    outputs=Schema(
        [ColSpec(kind, name, required=name == "source") for name, kind in _ANSWER.items()]
    ),
    params=ParamSchema(
        [
            *(ParamSpec(name, "string", "") for name in ("task", "query")),
            *(ParamSpec(name, "string", [], (-1,)) for name in ("labels", "prompts")),
        ]
    ),
)


class Served:
    """Takes files' bytes, and never a path or URL, which a caller could aim at the server."""

    def __init__(self, folder: str) -> None:
        from stages.model_source import place_in
        from stages.predict.loaded import LoadedModel

        self._model, self._lock = LoadedModel(place_in(folder)), threading.Lock()

    def predict(self, rows: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        try:
            with self._lock:
                answers = self._answers(rows, params or {})
        except SettingsError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        given = [name for name in _ANSWER if name == "error" or any(name in own for own in answers)]
        cells = [[own.get(name) for name in given] for own in answers]
        return pd.DataFrame(cells, columns=given, dtype=object)

    def _answers(self, rows: pd.DataFrame, params: Mapping[str, Any]) -> list[dict[str, Any]]:
        if "image" in rows:
            images = map(_file_in, rows["image"])
            return [answer.given() for answer in self._model.stream(images, **params)]
        if "text" not in rows:
            raise SettingsError("Give a column `image` of files in base64, or a column `text`.")
        vectors = self._model.embed_texts(rows["text"].fillna("").tolist())
        return [{"source": str(place), "embedding": own} for place, own in enumerate(vectors)]


def _file_in(cell: object) -> bytes:
    """The column is text to MLflow, whose own decoding would fail a whole batch for one row."""
    with suppress(ValueError):
        if isinstance(cell, str):
            return base64.b64decode(cell.rpartition(",")[2])
    return bytes(cell) if isinstance(cell, bytes | bytearray) else b""


def _load_pyfunc(path: str) -> Served:
    return Served(path)
