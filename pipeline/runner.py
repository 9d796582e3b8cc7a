"""Runs the steps that are out of date."""

import os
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
from pipeline.company import Company
from pipeline.display import Display, open_display
from pipeline.history import Journal
from pipeline.inventory import Files, list_sources, with_contents
from pipeline.leases import close_abandoned_runs, hold_lease, wait_for_removals
from pipeline.manifests import Manifest, Recipe, Slot, recipe_of, remember, slot_for
from pipeline.planner import why_it_runs
from pipeline.production.promoting import Promoter
from pipeline.production.settings import Promotion
from pipeline.quiet import redact
from pipeline.results import Decision, RunResult, StepResult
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


def run_until(
    pipeline: Pipeline,
    last: Sequence[str | None],
    address: str | None,
    quiet: bool,
    redo: Mapping[str, Redo] | None = None,
) -> RunResult:
    with (
        closing(open_display([step.name for step in pipeline.until(*last)], quiet)) as display,
        Cluster(address, [str(pipeline.folder)]) as cluster,
    ):
        return run_on(pipeline, last, cluster, display, Company(frozenset(), cluster), redo)


def run_on(
    pipeline: Pipeline,
    last: Sequence[str | None],
    cluster: Cluster,
    display: Display,
    company: Company,
    redo: Mapping[str, Redo] | None = None,
) -> RunResult:
    steps = pipeline.until(*last)
    sources = {step.name: list_sources(pipeline, step) for step in steps}
    close_abandoned_runs(pipeline)
    # Matplotlib would otherwise keep its font cache in the user's home.
    os.environ.setdefault("MPLCONFIGDIR", str(pipeline.local_state / "matplotlib"))
    with hold_lease(pipeline) as lease, Tracker(pipeline, steps, lease, display.warn) as tracker:
        finish_takedowns(pipeline, lease)
        stages = {step.name: step.stage for step in steps}
        for caution in (text for stage in stages.values() for text in stage.cautions(stages)):
            display.warn(caution)
        journal = Journal(pipeline, lease)
        runner = _Runner(pipeline, cluster, company, tracker, journal, display, redo or {})
        results = {step.name: runner.take(step, sources.pop(step.name)) for step in steps}
        decision = None
        if (rule := pipeline.promotion) and rule.step in results and not (pipeline.varied or redo):
            decision = runner.promote(rule)
        if not tracker.is_open and (run_id := journal.repeated_run()):
            journal.discard()
        else:
            if pipeline.varied:  # Even if all was reused, it needs its row in MLflow's table.
                tracker.open()
            run_id = tracker.finish(results, runner.outputs) or runner.latest_run_id
            journal.close(run_id)
    return RunResult(run_id, redact(pipeline.tracking_uri), results, promotion=decision)


@dataclass
class _Runner:
    pipeline: Pipeline
    cluster: Cluster
    company: Company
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
        self.journal.end(step, result, time.monotonic() - started)
        self.display.finish(step.name, result)
        return result

    def promote(self, rule: Promotion) -> Decision:
        def run_step(step: Step) -> StepResult:
            return self.take(step, list_sources(self.pipeline, step))

        decision = Promoter(self.pipeline, rule, self.manifests, self.tracker, run_step).decide()
        self.display.line("promote", "" if decision.is_new else "cached", str(decision))
        return decision

    def _result(self, step: Step, listed: Files) -> StepResult:
        if unmet := [name for name in step.needs if name not in self.manifests]:
            return StepResult("skipped", error=f"needs {', '.join(unmet)}")
        self.display.wait(step.name, "checking its inputs")
        files = with_contents(self.pipeline, step, listed, remember=True)
        recipe = recipe_of(step, files, self.outputs)
        self.journal.begin(step, recipe, self.outputs, self._cluster_for(step).users)
        wait_for_removals(self.pipeline.storage, self.display.warn)
        redo, failures = self.redo.get(step.name, Redo()), self.company.failures
        with self.company.turn(step, recipe.identity):
            self.cluster.check_stopping()
            slot = slot_for(self.pipeline.storage, recipe.identity)
            retrying = redo.failures and slot.done and slot.done.output.metrics.get("retryable")
            if not slot.done or redo.tars or retrying:
                if recipe.identity in failures:
                    return failures[recipe.identity]
                result = self._execute(step, files, recipe, slot, redo)
                if result.error:
                    failures[recipe.identity] = result
                return result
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
            cluster.check_stopping()
            self.display.show(step.name, event)
            tracked.log(event)

        storage = self.pipeline.storage
        taught = partial(_training_data, storage)
        cluster = self._cluster_for(step)
        context = Context(storage, cluster, log, slot.folder, self.outputs, files, redo, taught)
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
            tracked.log(Artifact("error.txt", traceback.format_exc().encode(errors="replace")))
            result = StepResult("failed", tracked.id, error=redact(self._explain(step, error)))
        tracked.finish(result)
        if (
            result.status == "ran"
            and self.manifests[step.name].is_a_model
            and step.name in self.pipeline.steps
        ):
            self.tracker.publish(step, result, self.outputs)
        return result

    def _cluster_for(self, step: Step) -> Cluster:
        """All variants wait for a step that they share, so it has everything."""
        is_shared = step.name in self.company.shared_steps
        return self.company.whole_cluster if is_shared else self.cluster

    def _done(
        self, step: Step, slot: Slot, manifest: Manifest, status: Literal["ran", "cached"]
    ) -> StepResult:
        self.manifests[step.name] = manifest
        output = manifest.output
        metrics = dict(output.metrics)
        if status == "cached" and "shards_built" in metrics:
            metrics |= dict.fromkeys(WORK_DONE, 0) | {"shards_reused": len(output.tars)}
        url = slot.storage.url(output.folder or slot.folder)
        return StepResult(status, manifest.run_id, url, metrics, output.digest)

    def _explain(self, step: Step, error: Exception) -> str:
        if isinstance(error, SettingsError):
            return str(self.pipeline.locate(step.name, error))
        if isinstance(error, Failure | OSError):
            return str(error)
        return "".join(traceback.format_exception(error)).strip()


def _training_data(storage: Storage, model_digest: str) -> "list[Dataset] | None":
    from pipeline.catalog import Catalog

    return Catalog(storage).training_data(model_digest)
