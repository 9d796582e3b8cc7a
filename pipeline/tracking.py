"""What goes to MLflow: a parent run, and a child run for each step."""

import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from cluster.errors import Failure
from pipeline.courier import Courier
from pipeline.leases import Lease
from pipeline.manifests import Recipe
from pipeline.models.card import model_card, scorers_of
from pipeline.provenance import PACKAGES, PIPELINE, package_versions, resolved_file
from pipeline.results import StepResult
from pipeline.spec import Pipeline, Step
from stages.events import Artifact, Event, Metrics
from stages.output import Output
from stages.settings import Location, Reference
from stages.stage import DATA_KINDS

if TYPE_CHECKING:
    from pipeline.experiment import Experiment

Result = TypeVar("Result")
PATIENCE_SECONDS = 60
FLUSH_SECONDS = 5
ROLES = {"model": "training", "scores": "evaluation"}


class TrackedRun:
    def __init__(self, courier: Courier, name: str, tags: Callable[[], dict[str, str]]) -> None:
        started = time.time()
        self._courier = courier
        self._created = courier.send(
            lambda experiment: experiment.create_run(name, started, tags())
        )
        self._last_step = 0
        self._metrics: list[tuple[Metrics, float]] = []
        self._flushed = started
        self.ended = False

    @property
    def id(self) -> str | None:
        """None if the server has been down for long."""
        return self._courier.wait(self._created, PATIENCE_SECONDS)

    def send(self, call: "Callable[[Experiment, str], None]") -> None:
        created = self._created
        self._courier.send(lambda e: None if created.exception() else call(e, created.result()))

    def log(self, event: Event) -> None:
        now = time.time()
        if isinstance(event, Metrics):
            self._last_step = max(self._last_step, event.step)
            self._metrics.append((event, now))
        elif isinstance(event, Artifact):
            self.send(lambda e, run: e.log_artifact(run, event))
        if now - self._flushed >= FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        """In batches: each call takes a core from training for some milliseconds."""
        points, self._metrics, self._flushed = self._metrics, [], time.time()
        if points:
            self.send(lambda e, run: e.log_metrics(run, points))

    def finish(self, result: StepResult) -> None:
        self.log(Metrics(result.metrics, self._last_step))
        facts = {"status": result.status, "output": result.output, "digest": result.digest}
        facts |= {
            "error": result.error,
            "built_by": result.run_id if result.status == "cached" else None,
        }
        tags = {f"shardmill.{name}": value for name, value in facts.items() if value}
        self.send(lambda e, run: e.log_tags(run, tags))
        self.end("FAILED" if result.status == "failed" else "FINISHED")

    def end(self, status: str) -> None:
        if not self.ended:
            self._flush()
            self.ended, now = True, time.time()
            self.send(lambda e, run: e.end_run(run, status, now))


class Tracker:
    """Holds everything back until a step has work to do, so an idle run never imports MLflow."""

    def __init__(
        self, pipeline: Pipeline, steps: list[Step], lease: Lease, warn: Callable[[str], None]
    ) -> None:
        self._pipeline, self._steps, self._lease, self._warn = pipeline, steps, lease, warn
        self._courier = Courier(pipeline, warn)
        self.is_open = False
        self._parent = TrackedRun(self._courier, pipeline.title[:200], self._tags)
        self._parent.send(self._describe)
        self._runs = [self._parent]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if not self.is_open:
            return
        interrupted = kind is not None and not issubclass(kind, Exception)
        for run in reversed(self._runs):
            run.end("KILLED" if interrupted else "FAILED")
        delivered = self._courier.close(1 if interrupted else PATIENCE_SECONDS)
        if not delivered and not self._courier.opened.exception():
            self._lease.write(self._pipeline.storage, ended=True)
            self._warn(
                "MLflow is still down, and lacks the end of this run. The results are stored."
            )

    @property
    def run_id(self) -> str | None:
        return self._parent.id if self.is_open else None

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._courier.start()
            if self._pipeline.tracking:  # The embedded database opens while Ray starts.
                self._courier.opened.result()

    def start(self, step: Step, inputs: Mapping[str, Output], recipe: Recipe) -> TrackedRun:
        self.open()
        run = self._child(step, inputs)
        for setting, location in step.stage.values_of(Location):
            if digest := recipe.sources.get(setting):
                self._log_input(run, f"{step.name}.{setting}", digest, location, "source")
        return run

    def call(self, function: "Callable[[Experiment], Result]") -> Result:
        """In its turn among the records. It fails if MLflow refuses, or stays down."""
        future = self._courier.send(lambda experiment: [function(experiment)])
        if answer := self._courier.wait(future, PATIENCE_SECONDS):
            return answer[0]
        cause = "it is down" if future.cancel() else future.exception()
        raise Failure(f"MLflow did not do its part: {cause}")

    def reuse(self, step: Step, inputs: Mapping[str, Output], result: StepResult) -> None:
        self._child(step, inputs).finish(result)

    def publish(self, step: Step, result: StepResult, outputs: Mapping[str, Output]) -> None:
        """Logs the step's model, or renews its card."""
        card = model_card(self._pipeline, step, outputs)

        def call(experiment: "Experiment") -> None:
            from pipeline.models.publishing import publish_model

            publish_model(experiment, result.run_id or "", outputs[step.name], card)

        self._courier.send(call)

    def finish(
        self, results: Mapping[str, StepResult], outputs: Mapping[str, Output]
    ) -> str | None:
        """Gives the parent every step's final metrics, and returns its id if there was work."""
        ran = {name for name, result in results.items() if result.status == "ran"}
        for step in (step for step in self._steps if step.stage.gives_a_model()):
            if ran & {own.name for own in scorers_of(self._pipeline, step)} - {step.name}:
                self.publish(step, results[step.name], outputs)
        metrics = {
            f"{name}/{key}": x for name, r in results.items() for key, x in r.metrics.items()
        }
        self._parent.log(Metrics(metrics))
        self._parent.end("FAILED" if any(r.error for r in results.values()) else "FINISHED")
        return self.run_id

    def _describe(self, experiment: "Experiment", run_id: str) -> None:
        experiment.log_params(run_id, self._pipeline.varied)
        texts = {PIPELINE: resolved_file(self._pipeline, self._steps), PACKAGES: package_versions()}
        for name, text in texts.items():
            experiment.log_artifact(run_id, Artifact(name, text.encode()))

    def _child(self, step: Step, inputs: Mapping[str, Output]) -> TrackedRun:
        def tags() -> dict[str, str]:
            parent = {"mlflow.parentRunId": self._parent.id or ""}
            return self._tags() | parent | {"shardmill.stage": step.stage_name}

        run = TrackedRun(self._courier, step.name, tags)
        self._runs.append(run)
        chosen = {f"{step.name}.{key}": value for key, value in step.chosen.items()}
        run.send(lambda e, run_id: e.log_params(run_id, {"stage": step.stage_name} | step.settings))
        self._parent.send(lambda e, run_id: e.log_params(run_id, chosen))
        for _, reference in step.stage.values_of(Reference):
            if self._pipeline.steps[reference.step].stage.produces in DATA_KINDS:
                output = inputs[reference.step]
                uri = self._pipeline.storage.url(output.folder or "")
                digest = output.digest_of(reference.part)
                self._log_input(
                    run, str(reference), digest, uri, ROLES.get(step.stage.produces, "source")
                )
        return run

    def _log_input(self, run: TrackedRun, name: str, digest: str, uri: str, role: str) -> None:
        run.send(lambda e, run_id: e.log_input(run_id, name, digest, uri, role))

    def _tags(self) -> dict[str, str]:
        from pipeline.experiment import LEASE_TAG

        return {
            LEASE_TAG: self._lease.token,
            "shardmill.version": version("shardmill"),
            "mlflow.source.name": self._pipeline.document.name,
            "mlflow.source.type": "LOCAL",
        } | _commit_tag()


def _commit_tag() -> dict[str, str]:
    """Of Shardmill's own code, where it runs from a checkout."""
    from mlflow.utils.git_utils import get_git_commit

    checkout = Path(__file__).parents[1]
    commit = get_git_commit(str(checkout)) if (checkout / ".git").exists() else None
    return {"mlflow.source.git.commit": commit} if commit else {}
