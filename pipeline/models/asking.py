"""`predict`: a model in this process, with no Ray."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cluster.storage import Storage, is_local
from stages.errors import SettingsError
from stages.model_source import MODEL_FILES, ModelPlace, place_in
from stages.predict.loaded import LoadedModel
from stages.predict.preparing import Input
from stages.predict.question import Answer

Named = str | os.PathLike[str]


def load_model(
    model: Named, *, file: Named | None = None, overrides: Mapping[str, object] | None = None
) -> LoadedModel:
    """`model` is an exported folder, `hf:ORG/NAME`, `models:/NAME@ALIAS`, or a step of `file`.

    The registry is that of `file`, or else `MLFLOW_TRACKING_URI`, or else `.shardmill` here.
    """
    name = os.fspath(model)
    if name.startswith("hf:"):
        return LoadedModel(name.removeprefix("hf:"))
    if name.startswith("models:/"):
        with tempfile.TemporaryDirectory() as scratch:
            return LoadedModel(_registered(name, file, overrides, Path(scratch)))
    if file and "/" not in name:
        return LoadedModel(_of_step(name, file, overrides))
    folder = os.path.abspath(name) if is_local(name) else name.rstrip("/")
    if missing := [own for own in MODEL_FILES if not Storage(folder).exists(own)]:
        raise SettingsError(
            f"{name} has no {missing[0]}. Name an exported model, hf:ORG/NAME, models:/NAME@ALIAS, "
            "or a step with --file."
        )
    return LoadedModel(place_in(folder))


def predict(
    model: Named,
    inputs: Input | Iterable[Input],
    *,
    file: Named | None = None,
    overrides: Mapping[str, object] | None = None,
    **question: Any,
) -> list[Answer]:
    """`load_model`, and then its `predict`. The inputs are paths, folders, bytes or PIL images."""
    return load_model(model, file=file, overrides=overrides).predict(inputs, **question)


def _registered(
    name: str, file: Named | None, overrides: Mapping[str, object] | None, scratch: Path
) -> ModelPlace:
    from pipeline.embedded import follow_move
    from pipeline.loading import load
    from pipeline.registry import fetch_version, pin
    from pipeline.spec import STATE_FOLDER

    if file:
        return place_in(pin(load(file, overrides), name).folder)
    database = Path(STATE_FOLDER, "mlflow.db").absolute()
    if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
        if not database.exists():
            raise SettingsError(
                f"Say whose registry has {name}, with --file or MLFLOW_TRACKING_URI."
            )
        follow_move(database)
    return place_in(fetch_version(uri or f"sqlite:///{database}", name, scratch).folder)


def _of_step(name: str, file: Named, overrides: Mapping[str, object] | None) -> ModelPlace:
    from pipeline.loading import load
    from pipeline.planner import finished_output
    from stages.settings import Reference

    pipeline = load(file, overrides)
    if not pipeline.step(name).stage.gives_a_model():
        raise SettingsError(f"{name} makes no model.")
    files = finished_output(pipeline, Reference(name)).files
    return {own.name: pipeline.storage.url(own.path) for own in files}
