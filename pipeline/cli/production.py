"""The commands for running unattended."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from json import dumps
from typing import Annotated

from cyclopts import Parameter

import pipeline
from pipeline.cli.app import Address, File, Json, Set, app, overrides_of
from stages.errors import SettingsError


@app.command
def schedule(
    file: File,
    /,
    *,
    once: Annotated[bool, Parameter(help="Do what is due and exit, as from cron.")] = False,
    status: Annotated[bool, Parameter(help="Show the last runs and the next.")] = False,
    set: Set = None,
    address: Address = None,
    json: Json = False,
) -> int:
    """Retrain whenever the file's schedule comes due."""
    from pipeline.display import printable

    overrides = overrides_of(set)
    if status:
        state = pipeline.schedule_status(file, overrides=overrides)
        ticks = [tick.model_dump(mode="json") for tick in state.ticks]
        lines = [*map(str, state.ticks), f"{state.next:%Y-%m-%d %H:%M %Z}  next"]
        print(
            dumps({"ticks": ticks, "next": state.next.isoformat()})
            if json
            else printable("\n".join(lines))
        )
        return 0
    if json and not once:
        raise SettingsError("--json needs --once or --status.")
    if not once:
        pipeline.schedule(
            file,
            overrides=overrides,
            address=address,
            tell=lambda text: print(printable(text), flush=True),
        )
        return 0
    with redirect_stdout(sys.stderr):
        done = pipeline.tick(file, overrides=overrides, address=address)
    words = printable(str(done or "Nothing is due, or another scheduler is at it."))
    print(dumps({"tick": done and done.model_dump(mode="json")}) if json else words)
    return int(bool(done and done.outcome == "failed"))


@app.command
def rollback(
    file: File,
    /,
    *,
    to: Annotated[int | None, Parameter(help="A version. By default the champion before.")] = None,
    set: Set = None,
    json: Json = False,
) -> None:
    """Give the champion alias back to an earlier version."""
    decision = pipeline.rollback(file, to=to, overrides=overrides_of(set))
    print(dumps(asdict(decision)) if json else decision)
