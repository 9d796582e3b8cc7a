"""Runs the steps that are out of date."""

import os
import posixpath
import time
import traceback
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from cluster.errors import Failure
from cluster.session import Cluster
from pipeline.display import Display, open_display
from pipeline.inventory import Files, list_sources, with_contents
from pipeline.leases import close_abandoned_runs
from pipeline.loading import Overrides, load
from pipeline.manifests import Manifest, Recipe, Slot, recipe_of, remember, slot_for
from pipeline.planner import why_it_runs
from pipeline.quiet import redact
from pipeline.results import RunResult, StepResult
from pipeline.spec import Pipeline, Step
from pipeline.tracking import Tracker
from stages.errors import SettingsError
from stages.events import Artifact, Event
from stages.output import Output
from stages.stage import Context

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
    return _run(load(file, overrides), until, address, quiet, retrying=None)


def reprocess(
    file: str | os.PathLike[str],
    step: str,
    *,
    failed: bool = False,
    overrides: Overrides | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> RunResult:
    """With `failed`, asks again for a step's samples that failed in a passing way, and no others.

    Later steps are left for the next `run`.
    """
    pipeline = load(file, overrides)
    if not failed:
        raise SettingsError("Say what to redo: --failed retries what failed in a passing way.")
    if pipeline.step(step).stage.produces != "dataset":
        raise SettingsError(f"{step} has no samples to retry; name a step that makes a dataset.")
    return _run(pipeline, step, address, quiet, retrying=step)


def _run(
    pipeline: Pipeline, until: str | None, address: str | None, quiet: bool, retrying: str | None
) -> RunResult:
    steps = pipeline.until(until)
    sources = {step.name: list_sources(pipeline, step) for step in steps}
    close_abandoned_runs(pipeline)
    # Matplotlib would otherwise keep its font cache in the user's home.
    os.environ.setdefault("MPLCONFIGDIR", str(pipeline.local_state / "matplotlib"))
    with (
        closing(open_display([step.name for step in steps], quiet)) as display,
        Tracker(pipeline, display.warn) as tracker,
        Cluster(address, [str(pipeline.folder)]) as cluster,
    ):
        stages = {step.name: step.stage for step in steps}
        for caution in (text for stage in stages.values() for text in stage.cautions(stages)):
            display.warn(caution)
        runner = _Runner(pipeline, cluster, tracker, display, retrying)
        results = {step.name: runner.take(step, sources.pop(step.name)) for step in steps}
        run_id = tracker.finish(results) or runner.latest_run_id
    return RunResult(run_id, redact(pipeline.tracking_uri), results)


@dataclass
class _Runner:
    pipeline: Pipeline
    cluster: Cluster
    tracker: Tracker
    display: Display
    retrying: str | None
    manifests: dict[str, Manifest] = field(default_factory=dict)

    @property
    def outputs(self) -> dict[str, Output]:
        return {name: manifest.output for name, manifest in self.manifests.items()}

    @property
    def latest_run_id(self) -> str | None:
        latest = max(self.manifests.values(), key=lambda m: m.finished_at, default=None)
        return latest.parent_run_id if latest else None

    def take(self, step: Step, listed: Files) -> StepResult:
        result = self._result(step, listed)
        self.display.finish(step.name, result)
        return result

    def _result(self, step: Step, listed: Files) -> StepResult:
        if unmet := [name for name in step.needs if name not in self.manifests]:
            return StepResult("skipped", error=f"needs {', '.join(unmet)}")
        self.display.wait(step.name, "checking its inputs")
        files = with_contents(self.pipeline, step, listed, remember=True)
        recipe = recipe_of(step, files, self.outputs)
        slot = slot_for(self.pipeline.storage, recipe)
        if not slot.done or (
            step.name == self.retrying and slot.done.output.metrics.get("retryable")
        ):
            return self._execute(step, files, recipe, slot)
        remember(self.pipeline, step, recipe)
        result = self._done(step, slot, slot.done, "cached")
        self.tracker.reuse(step, self.outputs, result)
        return result

    def _execute(self, step: Step, files: Files, recipe: Recipe, slot: Slot) -> StepResult:
        retry = step.name == self.retrying
        why = (
            "retrying its failures" if slot.done else why_it_runs(self.pipeline, step, recipe, slot)
        )
        self.display.start(step.name, f"{step.stage_name}: {why}")
        remember(self.pipeline, step, recipe)
        tracked = self.tracker.start(step, self.outputs, recipe)

        def log(event: Event) -> None:
            self.display.show(step.name, event)
            tracked.log(event)

        context = Context(
            self.pipeline.storage, self.cluster, log, slot.folder, self.outputs, files, retry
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
