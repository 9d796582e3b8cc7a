"""What all commands share: their common options, and how they print."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from stages.errors import SettingsError

if TYPE_CHECKING:
    from pipeline.results import RunResult, Variant

Json = Annotated[
    bool, Parameter(help="Print one JSON object, and nothing else, on standard output.")
]
Set = Annotated[
    list[str] | None, Parameter(help="Override a setting, as STEP.KEY=VALUE. Repeatable.")
]
Until = Annotated[str | None, Parameter(help="Only this step and those that it needs.")]
Address = Annotated[str | None, Parameter(help="A Ray cluster to use, not a private one.")]
Parallel = Annotated[
    int | None, Parameter(help="Of a sweep: how many variants at a time. By default what fits.")
]
File = Annotated[Path, Parameter(help="The pipeline file.")]


def _version() -> str:
    from importlib.metadata import version

    return version("shardmill")


app = App(
    name="shardmill",
    help="Raw images, alt-text and labels in; an evaluated model out.",
    version=_version,
    default_parameter=Parameter(negative=(), show_default=False, json_list=False),
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)


def overrides_of(assignments: Sequence[str] | None) -> dict[str, str]:
    for assignment in assignments or ():
        if "=" not in assignment:
            raise SettingsError(f"{assignment}: write it as STEP.KEY=VALUE.")
    return dict(assignment.split("=", 1) for assignment in assignments or ())


def conclude(result: "RunResult", json: bool) -> int:
    if json:
        print(dumps(asdict(result)))
    elif result.variants:
        print(table([_variant_row(variant) for variant in result.variants]))
    return 0 if result.ok else 1


def _variant_row(variant: "Variant") -> tuple[str, str]:
    from pipeline.display import summary
    from pipeline.spec import shown

    settings = " ".join(f"{key}={shown(value)}" for key, value in variant.settings.items())
    *_, last = steps = variant.steps.values()
    failed = next((f"failed: {step.error}" for step in steps if step.status == "failed"), None)
    return settings, (failed or summary(last))[:200]


def own_command() -> str:
    """As the user typed it, since it may not be on the path."""
    return "shardmill" if shutil.which("shardmill") else shlex.quote(sys.argv[0])


def table(rows: Sequence[Sequence[str]]) -> str:
    from pipeline.display import printable

    rows = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
