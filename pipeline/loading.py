"""Reads a pipeline file, and refuses a wrong one with the line and the remedy."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from cluster.listing import is_hidden
from cluster.storage import Storage, filesystem
from pipeline.document import Document, Keys
from pipeline.production.checks import check_production
from pipeline.production.settings import Promotion, ScheduleOrCron
from pipeline.registry import PREFIX, pin
from pipeline.spec import STATE_FOLDER, Pipeline, Step
from pipeline.validation import keys_of, validate
from stages import STAGES
from stages.errors import SettingsError, suggest
from stages.settings import Location, Reference, Settings, expand_variables
from stages.stage import Stage

Overrides = Mapping[str, object]
"""Values by `STEP.KEY`, or by a key of the file such as `root`."""

Name = Annotated[str, Field(pattern=r"^\w[\w-]*$", max_length=100)]


class PipelineFile(Settings):
    name: str | None = Field(None, min_length=1, max_length=200)
    """The MLflow experiment. By default the file's name."""
    root: Location | None = None
    """A folder or fsspec URL for the results. By default `.shardmill` beside the file."""
    tracking: Annotated[str, AfterValidator(expand_variables)] | None = None
    """An MLflow tracking URI. By default `MLFLOW_TRACKING_URI`, or else SQLite on local disk."""
    steps: dict[Name, dict[str, Any]] = Field(min_length=1)
    """Each step's `stage` and settings, by name."""
    sweep: Any = None
    """Variants to run: each `STEP.KEY` with a list of values, or a list of such grids."""
    promote: Promotion | None = None
    """When a model becomes the champion. Its keys are [below](#promote)."""
    schedule: ScheduleOrCron | None = None
    """A cron expression, or the keys [below](#schedule)."""


def load(file: str | os.PathLike[str], overrides: Overrides | None = None) -> Pipeline:
    return from_document(*read_document(file, overrides))


def read_document(
    file: str | os.PathLike[str], overrides: Overrides | None
) -> tuple[Document, Path]:
    """Also the folder that its paths start from."""
    document, folder = Document.read(Path(file)), Path(os.path.abspath(file)).parent
    if not isinstance(document.data, dict):
        raise document.error((), "a pipeline file needs `steps:`, with a step on each line below.")
    for path, value in (overrides or {}).items():
        override(document, path, value, folder, f"--set {path}")
    return document, folder


def from_document(document: Document, folder: Path) -> Pipeline:
    head = validate(PipelineFile, document.data, document, (), folder)
    root = str(head.root or folder / STATE_FOLDER)
    try:
        filesystem(root)
        if os.path.isfile(root):
            raise ValueError(f"{root} is a file; name a folder")
    except (ValueError, ImportError) as error:
        raise document.error(["root"], f"root: {error}.") from error
    tracking = _tracking(head.tracking, folder)
    bare = Pipeline(
        head.name or Path(document.name).stem, folder, Storage(root), tracking, {}, document
    )
    steps = {name: _step(name, fields, bare) for name, fields in head.steps.items()}
    ordered = _in_order(steps, document)
    pipeline = replace(bare, steps=ordered, promotion=head.promote, schedule=head.schedule)
    _check_inputs(pipeline)
    check_production(pipeline)
    return pipeline


def override(document: Document, path: str, value: object, folder: Path, place: str) -> None:
    keys: Keys = tuple(path.removeprefix("steps.").split(".", 2))
    steps = document.data.get("steps")
    if keys[0] == "schedule" and len(keys) > 1 and isinstance(document.data.get("schedule"), str):
        document.data["schedule"] = {"cron": document.data["schedule"]}
    is_of_the_file = keys[0] in ("promote", "schedule") and keys[0] not in (steps or ())
    if len(keys) > 1 and isinstance(steps, dict) and not is_of_the_file:
        if not isinstance(fields := steps.get(keys[0]), dict):
            raise SettingsError(f"{place}: there is no step {keys[0]}. {suggest(keys[0], steps)}")
        alternatives = _stage_class(keys[0], fields, document, folder).alternatives
        for other in (
            alternatives if keys[1] in alternatives and value not in (None, "null") else ()
        ):
            fields.pop(other, None)
        keys = ("steps", *keys)
    document.set(keys, value, place)


def _tracking(written: str | None, folder: Path) -> str | None:
    uri = written or os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and uri.startswith("sqlite:///"):
        path = Path(folder if written else "", uri.removeprefix("sqlite:///"))
        return f"sqlite:///{os.path.abspath(path)}"
    return uri


def _step(name: str, fields: dict[str, Any], pipeline: Pipeline) -> Step:
    document, folder = pipeline.document, pipeline.folder
    kind = _stage_class(name, fields, document, folder)
    settings = {key: value for key, value in fields.items() if key != "stage" and value is not None}
    for key in fields.keys() - settings.keys() - {"stage", *keys_of(kind)}:
        settings[key] = None  # An empty value means the default, but not under a wrong key.
    pinned = {}
    for key, value in settings.items():
        if kind.takes.get(key) == "model" and str(value).startswith(PREFIX):
            try:
                settings[key], pinned[key] = pin(pipeline, value)
            except SettingsError as error:
                raise document.error(("steps", name, key), f"{name}: {error}") from None
    stage = validate(kind, settings, document, ("steps", name), folder)
    return Step(name, fields["stage"], stage, pinned)


def _stage_class(
    step: str, fields: dict[str, Any], document: Document, folder: Path
) -> type[Stage]:
    name, keys = str(fields.get("stage") or ""), ("steps", step, "stage")
    if name in STAGES:
        return resolve_name(STAGES[name])
    if ":" not in name:
        fault = f"there is no stage {name}" if name else "it needs a `stage`"
        raise document.error(keys, f"{step}: {fault}. {suggest(name, STAGES)}")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Last, so that it cannot hide an installed package.
    try:
        kind = resolve_name(name)
    except Exception as error:
        remedy = "Put its module beside this file, under a name that no installed package has."
        raise document.error(keys, f"{step}: cannot import {name}: {error!r}. {remedy}") from error
    if not (isinstance(kind, type) and issubclass(kind, Stage) and hasattr(kind, "produces")):
        raise document.error(keys, f"{step}: {name} must subclass Stage and set `produces`.")
    return kind


def _in_order(steps: dict[str, Step], document: Document) -> dict[str, Step]:
    for step in steps.values():
        for setting, reference in step.stage.values_of(Reference):
            if reference.step not in steps:
                remedy = suggest(reference.step, steps.keys() - {step.name})
                if step.stage.takes.get(setting) == "model":
                    remedy += f" A folder is written ./{reference}."
                message = f"{step.name}: there is no step {reference.step}. {remedy}"
                raise document.error(("steps", step.name, setting), message)
    try:
        TopologicalSorter({name: step.needs for name, step in steps.items()}).prepare()
    except CycleError as error:
        ring = error.args[1][:0:-1]
        first = ring.index(next(name for name in steps if name in ring))
        cycle = ring[first:] + ring[: first + 1]
        message = f"the steps form a cycle: {' needs '.join(cycle)}. Remove one of those inputs."
        raise document.error(("steps", cycle[0]), message) from None
    # As written, wherever that order is possible.
    ordered: dict[str, Step] = {}
    while ready := [
        s for s in steps.values() if s.name not in ordered and ordered.keys() >= {*s.needs}
    ]:
        ordered[ready[0].name] = ready[0]
    return ordered


def _check_inputs(pipeline: Pipeline) -> None:
    for step in pipeline.steps.values():
        for setting, location in step.stage.values_of(Location):
            below = pipeline.storage.root.removeprefix(f"{location}/")
            if setting == "source" and below != pipeline.storage.root and not is_hidden(below):
                message = "the root is inside this source, and would be read as data; move it."
                raise pipeline.locate(step.name, SettingsError(message, setting))
        for setting, reference in step.stage.values_of(Reference):
            try:
                step.stage.check_input(setting, reference, pipeline.steps[reference.step].stage)
                check_split(pipeline, reference, setting)
            except SettingsError as error:
                raise pipeline.locate(step.name, error) from None


def check_split(pipeline: Pipeline, reference: Reference, setting: str | None = None) -> None:
    splits = _splits_of(pipeline, pipeline.step(reference.step))
    if reference.part and reference.part not in splits:
        remedy = suggest(reference.part, splits) if splits else "It has no splits."
        raise SettingsError(f"{reference.step} has no split {reference.part}. {remedy}", setting)


def _splits_of(pipeline: Pipeline, step: Step) -> list[str]:
    if (own := step.stage.split_names()) is not None:
        return own
    references = step.stage.values_of(Reference)
    inputs = (
        pipeline.steps[ref.step] for setting, ref in references if setting == references[0][0]
    )
    return list(dict.fromkeys(name for earlier in inputs for name in _splits_of(pipeline, earlier)))
