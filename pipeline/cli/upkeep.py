"""The commands that trace, check and remove what a root holds."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from json import dumps
from typing import TYPE_CHECKING, Annotated, TypeVar

from cyclopts import Parameter

import pipeline
from pipeline.cli.app import Address, File, Json, Set, app, overrides_of, table

if TYPE_CHECKING:
    from pipeline.tracing import Lineage, Result
    from pipeline.upkeep.collecting import Collection
    from pipeline.upkeep.forgetting import Forgetting

Yes = Annotated[bool, Parameter(help="Go ahead without asking.")]
Shown = TypeVar("Shown")
MOST_SAMPLES_SHOWN = 20


@app.command
def lineage(
    file: File,
    subject: Annotated[
        str, Parameter(help="A sample's URL, path or key; or a step, run id or models:/NAME@ALIAS.")
    ],
    /,
    *,
    set: Set = None,
    json: Json = False,
) -> None:
    """Show which datasets and models hold a sample, or what a model came from."""
    traced = pipeline.lineage(file, subject, overrides=overrides_of(set))
    print(dumps(asdict(traced)) if json else _lineage_text(traced))


@app.command
def forget(
    file: File,
    subject: Annotated[str, Parameter(help="A sample's URL, path or key.")],
    /,
    *,
    yes: Yes = False,
    set: Set = None,
    json: Json = False,
) -> None:
    """Erase a sample and its copies from the root, and block them for good."""

    def describe(found: "Forgetting") -> str:
        return (
            _lineage_text(found.held_by) or "The root does not hold it, so it can only be blocked."
        )

    approve = _asking(describe, "Erase and block it for good?", yes, json)
    result = pipeline.forget(file, subject, yes=approve, overrides=overrides_of(set))
    if json:
        print(dumps(asdict(result)))
    elif not result.erased:
        print("Nothing was changed. To erase it, add --yes.")
    elif not result.held_by.samples:
        print("Blocked. No sample was erased, since none has that name.")
    else:
        print("Erased and blocked. Your source files and exports are as they were.")
        for model in result.retrain:
            names = ", ".join([f"run {model.run_id}", *model.versions])
            print(f"Retrain {model.step} ({names}): it {model.relation}.")
        for artifact in result.unreached:
            print(f"{artifact} shows it, in another tracking store; forget it from there too.")


@app.command
def verify(
    file: File,
    /,
    *,
    repair: Annotated[bool, Parameter(help="Rebuild what is damaged, and nothing else.")] = False,
    set: Set = None,
    address: Address = None,
    json: Json = False,
) -> int:
    """Check every stored file against its checksum."""
    with redirect_stdout(sys.stderr):
        result = pipeline.verify(file, repair=repair, overrides=overrides_of(set), address=address)
    if json:
        print(dumps(asdict(result)))
        return int(not result.ok)
    rows = [(name, f"shards 0 to {len(tars) - 1}", "") for name, tars in result.shards.items()]
    for damage in result.damaged:
        users = (name if n is None else f"{name} shard {n}" for name, n in damage.steps.items())
        rows.append((damage.fault, damage.path, ", ".join(users) or "no current step"))
    found = f"{len(result.damaged):,} damaged" if result.damaged else "all whole"
    if result.damaged:
        advice = "run the pipelines named above" if repair else "--repair rebuilds just those"
        found += "; repaired" if result.ok else f"; {advice}"
    print(f"{table(rows)}\n{result.files:,} files, {_size(result.bytes)}: {found}.".lstrip())
    return int(not result.ok)


@app.command
def gc(
    file: File,
    /,
    *,
    keep: Annotated[int, Parameter(help="How many of the latest runs to keep. By default 1.")] = 1,
    yes: Yes = False,
    set: Set = None,
    json: Json = False,
) -> None:
    """Free what no kept run or registered model refers to, after listing it."""

    def describe(found: "Collection") -> str:
        rows = [(_size(item.bytes).rjust(9), item.what) for item in found.garbage]
        return "\n".join([table(rows) or "There is nothing to free.", *found.notes])

    ask = _asking(describe, "Remove these?", yes, json, lambda found: bool(found.garbage))
    result = pipeline.gc(file, keep=keep, yes=ask, overrides=overrides_of(set))
    if json:
        print(dumps(asdict(result) | {"bytes": result.bytes}))
    elif result.removed:
        print(f"Freed {_size(result.bytes)}.")
    elif result.garbage:
        print(f"Nothing was removed. To free {_size(result.bytes)}, add --yes.")


def _asking(
    describe: Callable[[Shown], str],
    question: str,
    yes: bool,
    json: bool,
    is_worth_asking: Callable[[Shown], bool] = lambda shown: True,
) -> Callable[[Shown], bool]:
    """Shows the list first. Only a person at a terminal is asked."""

    def approve(shown: Shown) -> bool:
        print(describe(shown), file=sys.stderr if json else sys.stdout, flush=True)
        if yes or json or not sys.stdin.isatty() or not is_worth_asking(shown):
            return yes
        print(f"{question} [y/N] ", end="", flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    return approve


def _lineage_text(traced: "Lineage") -> str:
    samples = [
        (
            "copy" if own.is_a_copy else "sample",
            own.source or "(forgotten)",
            f"key {own.key}",
            f"sha256 {own.sha256}" * bool(own.sha256),
        )
        for own in traced.samples[:MOST_SAMPLES_SHOWN]
    ]
    if more := traced.samples[MOST_SAMPLES_SHOWN:]:
        samples.append(("", f"and {len(more):,} more", "", ""))
    results = list(map(_result_row, [*traced.datasets, *traced.models, *traced.scores]))
    return "\n\n".join(table(rows) for rows in (samples, results) if rows)


def _result_row(result: "Result") -> tuple[str, ...]:
    return (
        result.step + ("" if result.is_latest else " (earlier)"),
        result.stage,
        result.relation,
        f"run {result.run_id}",
        ", ".join(result.versions + result.sources),
    )


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
