"""A pipeline's MLflow experiment. Importing this imports MLflow, with its telemetry off."""

import json
import logging
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from cluster.errors import Failure
from pipeline.embedded import artifacts_beside, follow_move
from pipeline.previews import note_preview
from pipeline.quiet import MLFLOW_ENVIRONMENT, redact
from pipeline.spec import Pipeline
from stages.batching import batched
from stages.events import Artifact, Metrics

for _name, _value in MLFLOW_ENVIRONMENT.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient, MlflowException  # noqa: E402
from mlflow.entities import (  # noqa: E402
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModel,
    Metric,
    Param,
    Run,
    RunTag,
    ViewType,
)
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository  # noqa: E402

LEASE_TAG = "shardmill.lease"
LONGEST_VALUE = 5000
ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


def client_for(uri: str) -> MlflowClient:
    for noisy in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    return MlflowClient(uri, uri)


@dataclass(frozen=True)
class Experiment:
    client: MlflowClient
    id: str
    pipeline: Pipeline

    @classmethod
    def open(cls, pipeline: Pipeline) -> Self:
        uri = pipeline.tracking_uri
        try:
            if not uri.startswith("sqlite:///"):
                served = uri.startswith(("http", "databricks"))
                return cls._find(pipeline, None if served else pipeline.storage.url("artifacts"))
            database = Path(uri.removeprefix("sqlite:///"))
            database.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{database}.lock"):  # Two processes cannot create the tables at once.
                experiment = cls._find(pipeline, artifacts_beside(database))
                if not pipeline.tracking:
                    follow_move(database)
            return experiment
        except Exception as error:  # From MLflow, requests or SQLAlchemy.
            cause = str(error).partition("\n")[0][:300]
            raise Failure(redact(f"Cannot use MLflow at {uri}: {cause}")) from error

    @classmethod
    def _find(cls, pipeline: Pipeline, artifacts: str | None) -> Self:
        client, name = client_for(pipeline.tracking_uri), pipeline.name
        if not (found := client.get_experiment_by_name(name)):
            kind = {
                "mlflow.experimentKind": "custom_model_development"
            }  # The UI opens on its runs.
            with suppress(MlflowException):  # Another run may have been first.
                client.create_experiment(name, artifacts, kind)
            found = client.get_experiment_by_name(name)
        if not found:
            raise PermissionError(f"the experiment {name} could not be created")
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        return cls(client, found.experiment_id, pipeline)

    def create_run(self, name: str, started: float, tags: Mapping[str, str]) -> str:
        return self.client.create_run(self.id, int(started * 1000), dict(tags), name).info.run_id

    def log_params(self, run_id: str, params: Mapping[str, object]) -> None:
        texts = {
            k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
            for k, v in params.items()
        }
        for batch in batched(texts.items(), 100):
            entries = [Param(key, redact(text)[:LONGEST_VALUE]) for key, text in batch]
            self.client.log_batch(run_id, params=entries)

    def log_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        entries = [RunTag(key, text[:LONGEST_VALUE]) for key, text in tags.items()]
        self.client.log_batch(run_id, tags=entries)

    def log_metrics(self, run_id: str, points: Iterable[tuple[Metrics, float]]) -> None:
        """Each with the time at which it was measured."""
        entries = (
            Metric(key, value, int(at * 1000), metrics.step)
            for metrics, at in points
            for key, value in metrics.values.items()
        )
        for batch in batched(entries, 1000):
            self.client.log_batch(run_id, batch)

    def log_input(self, run_id: str, name: str, digest: str, uri: str, role: str) -> None:
        dataset = Dataset(
            name, digest, "local" if "://" not in uri else "s3", json.dumps({"uri": redact(uri)})
        )
        self.client.log_inputs(
            run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", role)])]
        )

    def log_artifact(self, run_id: str, artifact: Artifact) -> None:
        note_preview(self.pipeline, run_id, artifact)
        folder, base = posixpath.split(artifact.name)
        with tempfile.TemporaryDirectory() as scratch:
            is_text = base.endswith((".json", ".txt", ".yaml", ".html"))
            data = redact(artifact.data.decode()).encode() if is_text else artifact.data
            Path(scratch, base).write_bytes(data)
            self.client.log_artifact(run_id, os.path.join(scratch, base), folder or None)

    def read_artifact(self, run_id: str, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                return Path(self.client.download_artifacts(run_id, name, scratch)).read_bytes()
            except MlflowException as error:
                raise Failure(f"Cannot read {name} of the run {run_id}: {error.message}") from error

    def remove_artifact(self, run_id: str, name: str) -> None:
        if run := self.find_run(run_id):
            store = get_artifact_repository(run.info.artifact_uri, self.pipeline.tracking_uri)
            if name in (
                file.path for file in store.list_artifacts(posixpath.dirname(name) or None)
            ):
                store.delete_artifacts(name)

    def models_of(self, run: Run) -> list[LoggedModel]:
        query = f"source_run_id = '{run.info.run_id}'"
        return list(self.client.search_logged_models([run.info.experiment_id], query))

    def remove_models_of(self, run_id: str) -> None:
        for model in self.models_of(run) if (run := self.find_run(run_id)) else ():
            self.client.delete_logged_model(model.model_id)
            get_artifact_repository(
                model.artifact_location, self.pipeline.tracking_uri
            ).delete_artifacts()

    def run_ids(self, query: str = "", view: int = ViewType.ACTIVE_ONLY) -> set[str]:
        found = every_page(partial(self.client.search_runs, [self.id], query, view))
        return {run.info.run_id for run in found}

    def deleted_runs(self) -> set[str]:
        return self.run_ids(view=ViewType.DELETED_ONLY)

    def find_run(self, run_id: str) -> Run | None:
        try:
            return self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code not in ABSENT:
                raise
            return None

    def end_run(self, run_id: str, status: str, at: float) -> None:
        self.client.set_terminated(run_id, status, int(at * 1000))

    def close_runs(self, token: str, at: float) -> None:
        """Ends a lease's open runs, in whichever experiment of this store they are."""
        experiments = [experiment.experiment_id for experiment in self.client.search_experiments()]
        query = f"tags.`{LEASE_TAG}` = '{token}' and attributes.status = 'RUNNING'"
        for run in self.client.search_runs(experiments, query):
            self.end_run(run.info.run_id, "KILLED", max(at, run.info.start_time / 1000))


def every_page(search: Callable[..., Any]) -> Iterator[Any]:
    page = search(page_token=None)
    yield from page
    while page.token:
        yield from (page := search(page_token=page.token))


def is_passing(error: Exception) -> bool:
    """Whether a call that failed so is worth making again."""
    if isinstance(error, MlflowException):
        return bool(error.get_http_status_code() >= 429)
    return not isinstance(error, FileNotFoundError | ImportError | TypeError | ValueError)
