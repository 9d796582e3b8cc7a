"""`reproduce`: runs a past run's own pipeline file again."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from cluster.session import Cluster
from pipeline.company import Company
from pipeline.display import open_display
from pipeline.document import Document
from pipeline.experiment import Experiment
from pipeline.history import RunRecord, runs_of
from pipeline.loading import Overrides, from_document, override
from pipeline.provenance import PACKAGES, PIPELINE, package_versions
from pipeline.results import RunResult
from pipeline.runner import run_on
from pipeline.sweeps.variants import variants_of
from stages.errors import SettingsError


def reproduce(
    file: str | os.PathLike[str],
    run_id: str,
    *,
    overrides: Overrides | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> RunResult:
    """`file` only says where the runs and the root are. What is still stored is reused, unless
    `overrides` names another root. It warns of packages and inputs that have changed."""
    places = {key: x for key, x in (overrides or {}).items() if key in ("name", "tracking")}
    current = variants_of(file, places)[0]
    experiment = Experiment.open(current)
    run = experiment.find_run(run_id)
    parent = run.data.tags.get("mlflow.parentRunId", run_id) if run else None
    runs = runs_of(current)
    if not parent or not (past := next((own for own in runs if own.run_id == parent), None)):
        raise SettingsError(
            f"{current.name} has no finished run {run_id}; `compare` lists the ids."
        )
    text, packages = (experiment.read_artifact(parent, name) for name in (PIPELINE, PACKAGES))
    document = Document.of(f"{PIPELINE} of run {parent}", text)
    document.data = _moved(document.data, past.folder, str(current.folder))
    document.data |= {"root": current.storage.root, "tracking": current.tracking}
    for path, value in (overrides or {}).items():
        override(document, path, value, current.folder, f"--set {path}")
    pipeline = from_document(document, current.folder)

    with closing(open_display(list(pipeline.steps), quiet)) as display:
        if changed := sorted(set(packages.decode().split()) - set(package_versions().split())):
            display.warn(f"that run had other packages: {', '.join(changed[:20])}")
        sharing = _sharing_of(past, runs)
        with Cluster(address, [str(pipeline.folder)]) as cluster:
            company = Company(frozenset(name for name in sharing if sharing[name] == 1), cluster)
            part = cluster.shared_by(max(sharing.values()))
            result = run_on(pipeline, [None], part, display, company)
        then = {name: step.digest for name, step in past.steps.items() if step.digest}
        if other := [
            n for n, step in result.steps.items() if then.get(n, step.digest) != step.digest
        ]:
            display.warn(
                f"{', '.join(other)} came out differently: the data, code or machine differ."
            )
    return result


def _sharing_of(past: RunRecord, runs: Sequence[RunRecord]) -> dict[str, int]:
    """For each step, that of the run which built its result."""
    built = (step for run in runs for step in run.steps.values() if step.status == "ran")
    by_run = {step.run_id: step.sharing for step in built}
    return {name: by_run.get(step.run_id, 1) for name, step in past.steps.items()}


def _moved(value: Any, old: str, new: str) -> Any:
    """With the paths below the project's folder as they are now."""
    if isinstance(value, dict):
        return {key: _moved(own, old, new) for key, own in value.items()}
    is_below = old and isinstance(value, str) and value.startswith(f"{old}/")
    return new + value.removeprefix(old) if is_below else value
