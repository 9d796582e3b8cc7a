"""`reprocess`: does again what a finished run accepted."""

import os
from collections.abc import Sequence

from pipeline.loading import Overrides, load
from pipeline.manifests import slot_for
from pipeline.planner import survey
from pipeline.results import RunResult
from pipeline.runner import run_until
from pipeline.spec import Pipeline
from stages.errors import SettingsError
from stages.stage import Redo


def reprocess(
    file: str | os.PathLike[str],
    step: str,
    *,
    failed: bool = False,
    shards: Sequence[int] = (),
    overrides: Overrides | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> RunResult:
    """Asks again for a step's samples that `failed` in a passing way, or redoes whole `shards`.

    Shards are numbered from 0, as `verify` lists them. Later steps are left for the next `run`.
    """
    pipeline = load(file, overrides)
    stage = pipeline.step(step).stage
    if not failed and not shards:
        raise SettingsError("Say what to redo: --shards 3,7, or --failed for passing failures.")
    if stage.produces != "dataset":
        raise SettingsError(f"{step} has no samples to redo; name a step that makes a dataset.")
    if shards and not stage.stores_shards():
        raise SettingsError(f"{step} only points into its input's shards; name that step.")
    tars = _numbered_tars(pipeline, step, shards) if shards else frozenset()
    return run_until(pipeline, [step], address, quiet, {step: Redo(failed, tars)})


def _numbered_tars(pipeline: Pipeline, step: str, numbers: Sequence[int]) -> frozenset[str]:
    identity = survey(pipeline, step).identities.get(step)
    if not (manifest := identity and slot_for(pipeline.storage, identity).latest):
        raise SettingsError(
            f"{step} has no shards with these settings yet; run the pipeline first."
        )
    tars = manifest.output.tars
    for number in numbers:
        if not 0 <= number < len(tars):
            raise SettingsError(f"{step} has no shard {number}; it has 0 to {len(tars) - 1}.")
    return frozenset(tars[number].path for number in numbers)
