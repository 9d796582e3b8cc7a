"""The commands that vary, compare and repeat runs."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from json import dumps
from typing import Annotated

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
