"""Each command parses its arguments, makes one Python call and prints the result."""

import shlex
import shutil
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

import pipeline
from stages.errors import SettingsError

if TYPE_CHECKING:
    from pipeline.results import RunResult

Json = Annotated[
    bool, Parameter(help="Print one JSON object, and nothing else, on standard output.")
]
Set = Annotated[
    list[str] | None, Parameter(help="Override a setting, as STEP.KEY=VALUE. Repeatable.")
]
Until = Annotated[str | None, Parameter(help="Only this step and those that it needs.")]
Address = Annotated[str | None, Parameter(help="A Ray cluster to use, not a private one.")]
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


@app.command
def demo(
    folder: Annotated[Path, Parameter(help="Where to build it.")] = Path("shardmill-demo"),
    /,
    *,
    json: Json = False,
) -> int:
    """Build a small example, run it, and say where to look."""
    from pipeline.demonstration import FILE_NAME
    from pipeline.display import summary

    result = pipeline.demo(folder)
    if not json and result.ok:
        command, file = _own_command(), shlex.quote(str(folder / FILE_NAME))
        rows = [(name, step.status, summary(step)) for name, step in result.steps.items()]
        print(f"\n{_table([('step', 'status', 'result'), *rows])}\n")
        print(_table([
            ("The pipeline:", file),
            ("Curves and pictures:", f"{command} ui {file}"),
            ("Retrain:", f"{command} run {file} --set model.lr=0.004"),
        ]))  # fmt: skip
    return _conclude(result, json)


@app.command
def plan(file: File, /, *, set: Set = None, until: Until = None, json: Json = False) -> None:
    """Show what would run, what would be reused, and why."""
    steps = pipeline.plan(file, overrides=_overrides(set), until=until)
    if json:
        print(dumps({"steps": {name: asdict(step) for name, step in steps.items()}}))
    else:
        print(
            _table([(name, step.stage, step.action, step.reason) for name, step in steps.items()])
        )


@app.command
def run(
    file: File,
    /,
    *,
    set: Set = None,
    until: Until = None,
    address: Address = None,
    json: Json = False,
) -> int:
    """Run what is out of date."""
    with redirect_stdout(sys.stderr):  # A user's stage may print.
        result = pipeline.run(file, overrides=_overrides(set), until=until, address=address)
    if not json and any(step.status == "ran" for step in result.steps.values()):
        print(f"See it in MLflow: {_own_command()} ui {shlex.quote(str(file))}", file=sys.stderr)
    return _conclude(result, json)


@app.command
def reprocess(
    file: File,
    step: Annotated[str, Parameter(help="A step that makes a dataset.")],
    /,
    *,
    failed: Annotated[
        bool, Parameter(help="Only the samples that failed in a passing way.")
    ] = False,
    set: Set = None,
    address: Address = None,
    json: Json = False,
) -> int:
    """Ask again for a step's failed samples."""
    with redirect_stdout(sys.stderr):
        result = pipeline.reprocess(
            file, step, failed=failed, overrides=_overrides(set), address=address
        )
    return _conclude(result, json)


@app.command
def download(
    *flags: Annotated[str, Parameter(allow_leading_hyphen=True, help="As img2dataset takes them.")],
    json: Json = False,
) -> None:
    """Download a list of URLs with img2dataset's flags and output layout.

    For example: --url_list urls.csv --caption_col text --output_format webdataset. Beside
    img2dataset's flags there are --allow_hosts, --per_host, --robots_txt and --max_bytes.
    """
    from pipeline.cli.fire_flags import parse_flags
    from stages.download.options import LISTS, DownloadOptions

    given: dict[str, Any] = parse_flags(flags, list(DownloadOptions.model_fields), LISTS)
    result = pipeline.download(given.pop("url_list", None), **given)
    print(dumps(vars(result)) if json else f"{result}\nWritten to {result.output}")


@app.command
def export(
    file: File,
    step: Annotated[str, Parameter(help="A step, or STEP.SPLIT.")],
    folder: Annotated[str, Parameter(help="A folder or fsspec URL.")],
    /,
    *,
    shard_size: Annotated[int | None, Parameter(help="Samples in each tar.")] = None,
    crops: Annotated[bool, Parameter(help="Of pages: also a picture of each region.")] = False,
    set: Set = None,
    json: Json = False,
) -> None:
    """Write a dataset as WebDataset shards, pages also as text, or a model as safetensors."""
    names = pipeline.export(
        file, step, folder, overrides=_overrides(set), shard_size=shard_size, crops=crops
    )
    print(
        dumps({"output": folder, "files": names})
        if json
        else f"Wrote {len(names)} files to {folder}"
    )


@app.command
def ui(
    file: File,
    /,
    *,
    port: Annotated[int | None, Parameter(help="By default 5000, or else any free one.")] = None,
    set: Set = None,
) -> None:
    """Serve the MLflow UI on loopback."""
    with (
        suppress(KeyboardInterrupt),
        pipeline.ui(file, overrides=_overrides(set), port=port) as url,
    ):
        print(f"{url}\nPress Ctrl-C to stop.", flush=True)
        threading.Event().wait()


def _overrides(assignments: Sequence[str] | None) -> dict[str, str]:
    for assignment in assignments or ():
        if "=" not in assignment:
            raise SettingsError(f"--set {assignment}: write it as STEP.KEY=VALUE.")
    return dict(assignment.split("=", 1) for assignment in assignments or ())


def _conclude(result: "RunResult", json: bool) -> int:
    if json:
        print(dumps(asdict(result)))
    return 0 if result.ok else 1


def _own_command() -> str:
    """As the user typed it, since it may not be on the path."""
    return "shardmill" if shutil.which("shardmill") else shlex.quote(sys.argv[0])


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
