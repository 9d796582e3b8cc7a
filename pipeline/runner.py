"""Runs the steps that are out of date."""

import os
import posixpath
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

from cluster.errors import Failure
from cluster.session import Cluster
from cluster.storage import Storage
from pipeline.display import Display, open_display
from pipeline.history import Journal
from pipeline.inventory import Files, list_sources, with_contents
from pipeline.leases import close_abandoned_runs, hold_lease, wait_for_removals
from pipeline.loading import Overrides, load
from pipeline.manifests import Manifest, Recipe, Slot, recipe_of, remember, slot_for
from pipeline.planner import survey, why_it_runs
from pipeline.quiet import redact
from pipeline.results import RunResult, StepResult
from pipeline.spec import Pipeline, Step
from pipeline.tracking import Tracker
from pipeline.upkeep.pending import finish_takedowns
from stages.errors import SettingsError
from stages.events import Artifact, Event
from stages.output import Output
from stages.stage import Context, Redo

if TYPE_CHECKING:
    from stages.shards.dataset import Dataset

WORK_DONE = ("processed", "shards_built")


def run(
    file: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
    until: str | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> RunResult:
    """Raises SettingsError, before any work, if the request is wrong.

    A step that fails raises nothing: see `ok` and each step's `error`. Steps that do not need it
    still run.
    """
    return run_until(load(file, overrides), [until], address, quiet)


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


def run_until(
    pipeline: Pipeline,
    last: Sequence[str | None],
    address: str | None,
    quiet: bool,
    redo: Mapping[str, Redo] | None = None,
) -> RunResult:
    steps = pipeline.until(*last)
    sources = {step.name: list_sources(pipeline, step) for step in steps}
    close_abandoned_runs(pipeline)
    # Matplotlib would otherwise keep its font cache in the user's home.
    os.environ.setdefault("MPLCONFIGDIR", str(pipeline.local_state / "matplotlib"))
    with (
        closing(open_display([step.name for step in steps], quiet)) as display,
        hold_lease(pipeline) as lease,
        Tracker(pipeline, lease, display.warn) as tracker,
        Cluster(address, [str(pipeline.folder)]) as cluster,
    ):
        finish_takedowns(pipeline, lease)
        stages = {step.name: step.stage for step in steps}
        for caution in (text for stage in stages.values() for text in stage.cautions(stages)):
            display.warn(caution)
        journal = Journal(pipeline, lease)
        runner = _Runner(pipeline, cluster, tracker, journal, display, redo or {})
        results = {step.name: runner.take(step, sources.pop(step.name)) for step in steps}
        run_id = tracker.finish(results) or runner.latest_run_id
        journal.close(run_id)
    return RunResult(run_id, redact(pipeline.tracking_uri), results)


@dataclass
class _Runner:
    pipeline: Pipeline
    cluster: Cluster
    tracker: Tracker
    journal: Journal
    display: Display
    redo: Mapping[str, Redo]
    manifests: dict[str, Manifest] = field(default_factory=dict)

    @property
    def outputs(self) -> dict[str, Output]:
        return {name: manifest.output for name, manifest in self.manifests.items()}

    @property
    def latest_run_id(self) -> str | None:
        latest = max(self.manifests.values(), key=lambda m: m.finished_at, default=None)
        return latest.parent_run_id if latest else None

    def take(self, step: Step, listed: Files) -> StepResult:
        started = time.monotonic()
        result = self._result(step, listed)
        facts = {"status": result.status, "run_id": result.run_id, "metrics": result.metrics}
        self.journal.note(step, seconds=time.monotonic() - started, **facts)
        self.display.finish(step.name, result)
        return result

    def _result(self, step: Step, listed: Files) -> StepResult:
        if unmet := [name for name in step.needs if name not in self.manifests]:
            return StepResult("skipped", error=f"needs {', '.join(unmet)}")
        self.display.wait(step.name, "checking its inputs")
        files = with_contents(self.pipeline, step, listed, remember=True)
        recipe = recipe_of(step, files, self.outputs)
        self.journal.begin(step, recipe.identity, self.outputs)
        wait_for_removals(
            self.pipeline.storage, lambda: self.display.wait(step.name, "waits for gc")
        )
        slot, redo = (
            slot_for(self.pipeline.storage, recipe.identity),
            self.redo.get(step.name, Redo()),
        )
        if (
            not slot.done
            or redo.tars
            or (redo.failures and slot.done.output.metrics.get("retryable"))
        ):
            return self._execute(step, files, recipe, slot, redo)
        remember(self.pipeline, step, recipe)
        result = self._done(step, slot, slot.done, "cached")
        self.tracker.reuse(step, self.outputs, result)
        return result

    def _execute(
        self, step: Step, files: Files, recipe: Recipe, slot: Slot, redo: Redo
    ) -> StepResult:
        why = "asked to redo" if slot.done else why_it_runs(self.pipeline, step, recipe, slot)
        self.display.start(step.name, f"{step.stage_name}: {why}")
        remember(self.pipeline, step, recipe)
        tracked = self.tracker.start(step, self.outputs, recipe)

        def log(event: Event) -> None:
            self.display.show(step.name, event)
            tracked.log(event)

        storage = self.pipeline.storage
        taught = partial(_training_data, storage)
        context = Context(
            storage, self.cluster, log, slot.folder, self.outputs, files, redo, taught
        )
        try:
            manifest = Manifest(
                recipe=recipe,
                output=step.stage.run(context),
                finished_at=time.time(),
                run_id=tracked.id,
                parent_run_id=self.tracker.run_id,
            )
            result = self._done(step, slot, slot.commit(manifest), "ran")
        except Exception as error:
            tracked.log(
                Artifact("error.txt", redact(traceback.format_exc()).encode(errors="replace"))
            )
            result = StepResult("failed", tracked.id, error=redact(self._explain(step, error)))
        tracked.finish(result)
        return result

    def _done(
        self, step: Step, slot: Slot, manifest: Manifest, status: Literal["ran", "cached"]
    ) -> StepResult:
        self.manifests[step.name] = manifest
        output = manifest.output
        metrics = dict(output.metrics)
        if status == "cached" and "shards_built" in metrics:
            metrics |= dict.fromkeys(WORK_DONE, 0) | {"shards_reused": len(output.tars)}
        folder = posixpath.dirname(output.files[0].path) if output.files else slot.folder
        return StepResult(status, manifest.run_id, slot.storage.url(folder), metrics, output.digest)

    def _explain(self, step: Step, error: Exception) -> str:
        if isinstance(error, SettingsError):
            return str(self.pipeline.locate(step.name, error))
        if isinstance(error, Failure | OSError):
            return str(error)
        return "".join(traceback.format_exception(error)).strip()


def _training_data(storage: Storage, model_digest: str) -> "list[Dataset] | None":
    from pipeline.catalog import Catalog

    return Catalog(storage).training_data(model_digest)
