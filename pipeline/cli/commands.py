"""Each command parses its arguments, makes one Python call and prints the result."""

import shlex
import sys
import threading
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated, Any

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
    own_command,
    table,
)
from stages.errors import SettingsError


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
        command, file = own_command(), shlex.quote(str(folder / FILE_NAME))
        rows = [(name, step.status, summary(step)) for name, step in result.steps.items()]
        print(f"\n{table([('step', 'status', 'result'), *rows])}\n")
        print(table([
            ("The pipeline:", file),
            ("Curves and pictures:", f"{command} ui {file}"),
            ("Retrain:", f"{command} run {file} --set model.lr=0.004"),
        ]))  # fmt: skip
    return conclude(result, json)


@app.command
def init(
    *paths: Annotated[str, Parameter(help="Folders, tables of images or URLs, shards or crawls.")],
    file: Annotated[Path, Parameter(help="The pipeline file to write.")] = Path("pipeline.yaml"),
    json: Json = False,
) -> None:
    """Look at your data, and write a pipeline file that runs as it is."""
    text = pipeline.init(*paths, file=file)
    print(dumps({"file": str(file), "text": text}) if json else text)
    print(f"Wrote it. Next: {own_command()} run {shlex.quote(str(file))}", file=sys.stderr)


@app.command
def plan(file: File, /, *, set: Set = None, until: Until = None, json: Json = False) -> None:
    """Show what would run, what would be reused, and why."""
    steps = pipeline.plan(file, overrides=overrides_of(set), until=until)
    if json:
        print(dumps({"steps": {name: asdict(step) for name, step in steps.items()}}))
    else:
        print(table([(name, step.stage, step.action, step.reason) for name, step in steps.items()]))


@app.command
def run(
    file: File,
    /,
    *,
    set: Set = None,
    until: Until = None,
    address: Address = None,
    parallel: Parallel = None,
    json: Json = False,
) -> int:
    """Run what is out of date."""
    with redirect_stdout(sys.stderr):  # A user's stage may print.
        result = pipeline.run(
            file, overrides=overrides_of(set), until=until, address=address, parallel=parallel
        )
    if not json and any(step.status == "ran" for step in result.steps.values()):
        print(f"See it in MLflow: {own_command()} ui {shlex.quote(str(file))}", file=sys.stderr)
    return conclude(result, json)


@app.command
def reprocess(
    file: File,
    step: Annotated[str, Parameter(help="A step that makes a dataset.")],
    /,
    *,
    failed: Annotated[
        bool, Parameter(help="Only the samples that failed in a passing way.")
    ] = False,
    shards: Annotated[str, Parameter(help="Whole shards by number, such as 3,7.")] = "",
    set: Set = None,
    address: Address = None,
    json: Json = False,
) -> int:
    """Redo chosen shards of a step, or ask again for its failed samples."""
    words = shards.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise SettingsError(f"--shards {shards}: write numbers, such as 3,7.")
    numbers = list(map(int, words))
    with redirect_stdout(sys.stderr):
        result = pipeline.reprocess(
            file, step, failed=failed, shards=numbers, overrides=overrides_of(set), address=address
        )
    return conclude(result, json)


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
        file, step, folder, overrides=overrides_of(set), shard_size=shard_size, crops=crops
    )
    print(
        dumps({"output": folder, "files": names})
        if json
        else f"Wrote {len(names)} files to {folder}"
    )


@app.command
def report(
    file: File,
    /,
    *,
    output: Annotated[str | None, Parameter(help="Where to write it, if not in the root.")] = None,
    run: Annotated[str | None, Parameter(help="A run's id. By default the last run.")] = None,
    set: Set = None,
    json: Json = False,
) -> None:
    """Write one self-contained HTML page about a run, and log it to MLflow."""
    path = pipeline.report(file, output=output, run=run, overrides=overrides_of(set))
    print(dumps({"output": path}) if json else path)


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
        pipeline.ui(file, overrides=overrides_of(set), port=port) as url,
    ):
        print(f"{url}\nPress Ctrl-C to stop.", flush=True)
        threading.Event().wait()
