"""The `predict` command."""

import os
import posixpath
import sys
from collections.abc import Sequence
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import pipeline
from pipeline.cli.app import Json, Set, app, overrides_of, table
from stages.errors import SettingsError

if TYPE_CHECKING:
    from stages.predict.question import Answer

USUAL_TOP = 10


@app.command
def predict(
    model: Annotated[
        str, Parameter(help="An exported folder, hf:ORG/NAME, models:/NAME@ALIAS, or a step.")
    ],
    /,
    *inputs: Annotated[str, Parameter(help="Images or PDFs: files, folders or patterns.")],
    labels: Annotated[list[str] | None, Parameter(help="Classify among these: cat,dog.")] = None,
    prompt: Annotated[list[str] | None, Parameter(help="With {} for a label. Repeatable.")] = None,
    search: Annotated[str | None, Parameter(help="Rank the images by a sentence.")] = None,
    top: Annotated[int | None, Parameter(help="How many matches to give. By default 10.")] = None,
    embed: Annotated[bool, Parameter(help="Give each image's embedding.")] = False,
    output: Annotated[str | None, Parameter(help="Write a .csv or .parquet file.")] = None,
    file: Annotated[Path | None, Parameter(help="The pipeline of the step or registry.")] = None,
    set: Set = None,
    json: Json = False,
) -> int:
    """Caption, classify, embed or search images, or read documents. By default it captions."""
    if not inputs:
        raise SettingsError("Name the images or documents after the model.")
    if output and not output.lower().endswith((".csv", ".parquet")):
        raise SettingsError(f"--output {output}: name a .csv or a .parquet file.")
    if search is not None and not search.strip():
        raise SettingsError("--search needs a sentence.")
    if top is not None and (top < 1 or not search):
        raise SettingsError("--top is a positive number of matches, for --search.")
    loaded = pipeline.load_model(model, file=file, overrides=overrides_of(set))
    question = {"labels": _labels(labels or []), "prompts": prompt, "query": search}
    question["task"] = "embed" if embed else None
    found = (loaded.predict if search else loaded.stream)(inputs, **question)
    answers = []
    for answer in _best(list(found), top) if search else found:
        answers.append(answer)
        if not json and (answer.error or not output):
            print(_lines(answer), file=sys.stderr if answer.error else sys.stdout, flush=True)
    failed = all(answer.error for answer in answers)
    if output and not failed:
        _save(answers, output)
    if json:
        print(dumps({"answers": [answer.given() for answer in answers]}))
    return int(failed)


def _labels(given: Sequence[str]) -> list[str]:
    """One --labels is a list. Several are one label each, which may then have commas."""
    return [label.strip() for label in (given[0].split(",") if len(given) == 1 else given)]


def _save(answers: "list[Answer]", output: str) -> None:
    from cluster.storage import Storage
    from stages.predict.tables import encoded, table_of
    from stages.settings import Location

    folder, name = posixpath.split(Location.parse(output, os.getcwd()))
    Storage(folder).write(name, encoded(table_of(answers), name.rpartition(".")[2].lower()))


def _best(answers: "list[Answer]", top: int | None) -> "list[Answer]":
    found = [answer for answer in answers if not answer.error][: top or USUAL_TOP]
    return found + [answer for answer in answers if answer.error]


def _lines(answer: "Answer") -> str:
    name = answer.source + (f", page {answer.page}" if answer.page else "")
    score = None if answer.score is None else f"{answer.score:.3f}"
    vector = answer.embedding and " ".join(f"{value:.6g}" for value in answer.embedding)
    cells = [name, answer.caption, answer.label, score, vector, answer.error]
    regions = [
        ["", own["label"], f"{own['score']:.3f}", own["text"]] for own in answer.regions or ()
    ]
    return "\n".join(filter(None, map(table, ([[str(cell) for cell in cells if cell]], regions))))
