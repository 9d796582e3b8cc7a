"""A step's identity, and the manifest that says it is done."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from cluster.storage import Storage
from pipeline.inventory import Files
from pipeline.spec import Pipeline, Step
from stages.hashing import digest, digest_of_text
from stages.output import Output, Record, commit, parse
from stages.settings import Location, Reference


class Recipe(BaseModel):
    """All that a step's result depends on. Steps and files appear as digests, not as names."""

    stage: str
    revision: int
    settings: dict[str, Any]
    sources: dict[str, str]

    @property
    def identity(self) -> str:
        return digest(self.model_dump())


class Manifest(Record):
    recipe: Recipe
    output: Output
    finished_at: float
    run_id: str | None
    parent_run_id: str | None
    former: tuple[dict[str, str], ...] = ()
    """Its `digests` before each takedown. A forgotten row's `detail` is a place in this list."""

    @property
    def digests(self) -> dict[str, str]:
        """By split, with the whole under the empty name."""
        return {"": self.output.digest} | {n: s.digest for n, s in self.output.subsets.items()}

    def learnt_from(self, setting: str) -> bool:
        """Whether a dataset that this setting names went into its weights."""
        unlearnt = ("from", "truth") if self.recipe.stage == "evaluate" else ("validation",)
        return self.is_a_model and setting not in unlearnt

    @property
    def is_a_model(self) -> bool:
        return any(file.name == "model.safetensors" for file in self.output.files)


def is_manifest(path: str) -> bool:
    return bool(re.fullmatch(r"steps/\w+/manifest-\d+\.json", path))


def digest_of_files(contents: Iterable[tuple[str, str]]) -> str:
    return digest_of_text("".join(f"{name}\0{content}\0" for name, content in contents))


def recipe_of(step: Step, files: Files, inputs: Mapping[str, Output]) -> Recipe:
    def portable(value: object) -> object:
        match value:
            case Reference():
                return step.stage.input_digest(value, inputs[value.step])
            case Location():
                return value.portable
            case BaseModel():
                return portable(dict(value))
            case dict():
                return sorted(([portable(k), portable(v)] for k, v in value.items()), key=repr)
            case set() | frozenset():
                return sorted(map(portable, value), key=repr)
            case list() | tuple():
                return list(map(portable, value))
        return value if isinstance(value, str | int | float | None) else str(value)

    stage = step.stage
    keys = {info.alias or name: name for name, info in type(stage).model_fields.items()}
    settings = {
        key: portable(getattr(stage, keys[key])) for key in stage.chosen().keys() - stage.incidental
    }
    sources = {
        setting: digest_of_files((file.name, file.content) for file in listed)
        for setting, listed in files.items()
    }
    return Recipe(
        stage=step.stage_name, revision=stage.revision, settings=settings, sources=sources
    )


@dataclass(frozen=True)
class Slot:
    """Where a recipe's result is kept. Manifests are numbered, since none is ever replaced."""

    storage: Storage
    folder: str
    manifests: int
    latest: Manifest | None
    is_whole: bool

    @property
    def done(self) -> Manifest | None:
        return self.latest if self.is_whole else None

    def commit(self, manifest: Manifest) -> Manifest:
        return commit(self.storage, f"{self.folder}/manifest-{self.manifests:04}.json", manifest)


def slot_for(storage: Storage, identity: str) -> Slot:
    folder = f"steps/{identity}"
    paths = list(filter(is_manifest, storage.records(folder)))
    latest = parse(Manifest, storage.read(paths[-1])) if paths else None
    is_whole = bool(latest and not storage.damaged(latest.output.stored))
    return Slot(storage, folder, len(paths), latest, is_whole)


def remember(pipeline: Pipeline, step: Step, recipe: Recipe) -> None:
    """Notes what a step last was, which serves only to tell the user what changed."""
    if last_recipe(pipeline, step) != recipe:
        pipeline.storage.write(note_path(pipeline, step.name), recipe.model_dump_json().encode())


def last_recipe(pipeline: Pipeline, step: Step) -> Recipe | None:
    with suppress(FileNotFoundError, ValueError):
        return Recipe(**json.loads(pipeline.storage.read(note_path(pipeline, step.name))))
    return None


def note_path(pipeline: Pipeline, step: str) -> str:
    return f"latest/{digest([pipeline.name, step])}.json"
