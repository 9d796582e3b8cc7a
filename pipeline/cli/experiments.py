"""The commands that vary, compare and repeat runs, and that ask a model."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import pipeline
from pipeline.cli.app import (
    Address,
    File,
    Json,
    Parallel,
    Set,
    Until,
    app,
    conclude,
    overrides_of,
    table,
)
from stages.errors import SettingsError

if TYPE_CHECKING:
    from stages.predict.question import Answer

USUAL_TOP = 10


@app.command
def sweep(
    file: File,
    /,
    *settings: Annotated[str, Parameter(help="STEP.KEY=A,B,... By default the file's own sweep.")],
    parallel: Parallel = None,
    set: Set = None,
    until: Until = None,
    address: Address = None,
    json: Json = False,
) -> int:
    """Run every combination of some settings, building what they share once."""
    axes = (
        f"{dumps(key)}: {text if text.startswith('[') else f'[{text}]'}"
        for key, text in overrides_of(settings).items()
    )
    overrides = overrides_of(set) | ({"sweep": f"{{{', '.join(axes)}}}"} if settings else {})
    with redirect_stdout(sys.stderr):
        result = pipeline.sweep(
            file, overrides=overrides, until=until, address=address, parallel=parallel
        )
    return conclude(result, json)


@app.command
def compare(
    file: File,
    /,
    *,
    metric: Annotated[
        list[str] | None, Parameter(help="A column. Repeatable; the first ranks.")
    ] = None,
    set: Set = None,
    json: Json = False,
) -> None:
    """Show runs side by side: the settings that differ, and the scores over seeds."""
    rankings = pipeline.compare(file, metrics=metric or (), overrides=overrides_of(set))
    if json:
        print(dumps({"rankings": list(map(asdict, rankings))}))
        return
    print("\n\n".join(f"{own.title}\n{table(own.cells)}" for own in rankings))
    if len({own.step for own in rankings}) < len(rankings):
        print("\nScores on different data are not ranked against each other.")


@app.command
def reproduce(
    file: File,
    run: Annotated[str, Parameter(help="The id of a past run.")],
    /,
    *,
    set: Set = None,
    address: Address = None,
    json: Json = False,
) -> int:
    """Run a past run's own settings again. With --set root=..., nothing is reused."""
    with redirect_stdout(sys.stderr):
        result = pipeline.reproduce(file, run, overrides=overrides_of(set), address=address)
    return conclude(result, json)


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
    output: Annotated[Path | None, Parameter(help="Write a .csv or .parquet file.")] = None,
    file: Annotated[Path | None, Parameter(help="The pipeline of the step or registry.")] = None,
    set: Set = None,
    json: Json = False,
) -> int:
    """Caption, classify, embed or search images, or read documents. By default it captions."""
    if not inputs:
        raise SettingsError("Name the images or documents after the model.")
    if output and output.suffix.lower() not in (".csv", ".parquet"):
        raise SettingsError(f"--output {output}: name a .csv or a .parquet file.")
    if top is not None and (top < 1 or not search):
        raise SettingsError("--top is a positive number of matches, for --search.")
    # One --labels is a list; several are one label each, which may then have commas.
    names = [
        own.strip()
        for own in (labels[0].split(",") if labels and len(labels) == 1 else labels or ())
    ]
    question = {
        "task": "embed" if embed else None,
        "labels": names,
        "prompts": prompt,
        "query": search,
    }
    loaded = pipeline.load_model(model, file=file, overrides=overrides_of(set))
    answers = []
    for answer in (
        _best(loaded.predict(inputs, **question), top)
        if search
        else loaded.stream(inputs, **question)
    ):
        answers.append(answer)
        if not json and (answer.error or not output):
            print(_lines(answer), file=sys.stderr if answer.error else sys.stdout, flush=True)
    if output:
        from cluster.storage import Storage
        from stages.predict.tables import encoded, table_of

        Storage(str(output.absolute().parent)).write(
            output.name, encoded(table_of(answers), output.suffix[1:].lower())
        )
    if json:
        print(dumps({"answers": [answer.given() for answer in answers]}))
    return int(all(answer.error for answer in answers))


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
