"""`reproduce`: runs a past run's own pipeline file again."""

import os
import sys
import tempfile
from pathlib import Path

from pipeline.experiment import Experiment
from pipeline.history import runs_of
from pipeline.loading import Overrides, from_document, read_document
from pipeline.provenance import PACKAGES, PIPELINE, package_versions
from pipeline.results import RunResult
from pipeline.runner import run_until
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
    if not (run := experiment.find_run(run_id)):
        raise SettingsError(f"MLflow has no run {run_id}; `compare` lists the ids.")
    parent = run.data.tags.get("mlflow.parentRunId", run_id)
    if PIPELINE not in (artifact.path for artifact in experiment.client.list_artifacts(parent)):
        raise SettingsError(f"The run {run_id} has no {PIPELINE}.")
    with tempfile.TemporaryDirectory() as scratch:
        saved, packages = (
            experiment.client.download_artifacts(parent, name, scratch)
            for name in (PIPELINE, PACKAGES)
        )
        document, _ = read_document(saved, overrides)
        then = set(Path(packages).read_text().split())
    # The stored ones may lack a password, and the project may have moved.
    own = {"root": current.storage.root, "tracking": current.tracking}
    document.data |= {key: value for key, value in own.items() if key not in (overrides or {})}

    def warn(text: str) -> None:
        if not quiet:
            print(f"warning: {text}", file=sys.stderr)

    if changed := sorted(then - set(package_versions().split())):
        warn(f"that run had other packages: {', '.join(changed[:20])}. See its {PACKAGES}.")
    result = run_until(from_document(document, current.folder), [None], address, quiet)
    for before in (run for run in runs_of(current) if run.run_id == parent):
        digests = {name: step.digest for name, step in result.steps.items()}
        if other := [
            n for n, step in before.steps.items() if step.digest not in (None, digests.get(n))
        ]:
            warn(f"{', '.join(other)} came out differently, by their data, code or hardware.")
        break
    return result
