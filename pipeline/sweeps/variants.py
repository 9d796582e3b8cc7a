"""Expands a sweep into pipelines, each checked before any of them runs."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from pipeline.document import Document
from pipeline.loading import Overrides, from_document, override, read_document
from pipeline.spec import Pipeline

MOST_VARIANTS = 1000
SHAPE = "write it as {STEP.KEY: [VALUE, ...]}, or as a list of such mappings"


def variants_of(file: str | os.PathLike[str], overrides: Overrides | None) -> list[Pipeline]:
    """The pipeline itself if it has no sweep. A setting that is overridden is not swept."""
    document, folder = read_document(file, overrides)
    pinned = {path.removeprefix("steps.") for path in overrides or ()}
    choices = _choices(document, pinned)
    keys = list(dict.fromkeys(key for choice in choices for key in choice))
    variants = [_variant(document, folder, choice, keys) for choice in choices]
    return list({json.dumps(own.varied, sort_keys=True): own for own in variants}.values())


def shared_steps(variants: Sequence[Pipeline]) -> frozenset[str]:
    """Those that are the same in all, as is all that they need."""
    shared: set[str] = set()
    for name, step in variants[0].steps.items():
        if shared >= set(step.needs) and all(own.steps[name] == step for own in variants):
            shared.add(name)
    return frozenset(shared)


def _choices(document: Document, pinned: set[str]) -> list[dict[str, object]]:
    """Each mapping is a grid."""
    sweep = document.data.get("sweep")
    grids = sweep if isinstance(sweep, list) and sweep else [sweep or {}]
    choices: list[dict[str, object]] = []
    for grid in grids:
        if not isinstance(grid, Mapping):
            raise document.error(["sweep"], f"sweep: {SHAPE}.")
        axes = {
            key.removeprefix("steps."): x if isinstance(x, list | tuple) else [x]
            for key, x in grid.items()
        }
        for key, values in axes.items():
            if "." not in key or not values:
                raise document.error(["sweep", key], f"sweep: {key} cannot be swept so; {SHAPE}.")
        axes = {key: values for key, values in axes.items() if key not in pinned}
        if len(choices) + math.prod(map(len, axes.values())) > MOST_VARIANTS:
            raise document.error(["sweep"], f"sweep: it has over {MOST_VARIANTS:,} variants.")
        choices += [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return choices


def _variant(
    base: Document, folder: Path, choice: Mapping[str, object], keys: list[str]
) -> Pipeline:
    document = deepcopy(base)
    for key, value in choice.items():
        # Quoted, since text would otherwise be read as YAML a second time.
        given = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value
        override(document, key, given, folder, f"{document.place_of(['sweep', key])}: sweep {key}")
    pipeline = from_document(document, folder)
    for key in choice:
        step, setting, *_ = key.split(".")
        if setting in pipeline.step(step).stage.incidental:
            message = f"sweep: {key} does not affect the result, so all its variants would be one."
            raise base.error(["sweep", key], message)
    steps = [key for key in keys if key.partition(".")[0] in pipeline.steps]
    return replace(pipeline, varied={key: _value_in(pipeline, key) for key in steps})


def _value_in(pipeline: Pipeline, key: str) -> object:
    """As it was understood, so that 1e-3 and 0.001 are one variant."""
    step, *names = key.split(".", 2)
    value: Any = pipeline.step(step).settings | {"stage": pipeline.step(step).stage_name}
    for name in names:
        value = (value or {}).get(name)
    return value
