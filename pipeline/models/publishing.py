"""Logs a step's model to MLflow as a pyfunc model, with no pickle."""

import json
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from mlflow import pyfunc
from mlflow.entities import LoggedModel, LoggedModelOutput
from mlflow.models import Model

from pipeline.experiment import Experiment
from pipeline.models import flavor
from stages.output import Output

NAME, CARD = "model", "README.md"


def publish_model(
    experiment: Experiment, run_id: str, output: Output, card: str
) -> LoggedModel | None:
    """Under the run that built it. If it is there already, only its card is renewed."""
    client = experiment.client
    if not (run := experiment.find_run(run_id)) or run.info.lifecycle_stage == "deleted":
        return None
    logged = next(iter(experiment.models_of(run)), None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "whole")
        if logged is None or logged.status != "READY":
            logged = logged or client.create_logged_model(run.info.experiment_id, NAME, run_id)
            described = Model(
                artifact_path=logged.artifact_location,
                run_id=run_id,
                model_id=logged.model_id,
                signature=flavor.SIGNATURE,
            )
            _save(experiment, output, described, Path(scratch, "files"), folder)
        folder.mkdir(exist_ok=True)
        (folder / CARD).write_text(card, encoding="utf-8")
        client.log_model_artifacts(logged.model_id, str(folder))
        client.log_artifact(run_id, str(folder / CARD))
    if logged.status != "READY":
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        client.finalize_logged_model(logged.model_id, "READY")
    return logged


def _save(experiment: Experiment, output: Output, model: Model, files: Path, folder: Path) -> None:
    files.mkdir()
    for file in output.files:
        (files / file.name).write_bytes(experiment.pipeline.storage.read(file.path))
    pyfunc.save_model(
        str(folder),
        loader_module=flavor.__name__,
        data_path=str(files),
        mlflow_model=model,
        pip_requirements=[_own_requirement()],
    )


def _own_requirement() -> str:
    """From where this copy was installed, and never from a name that a stranger could publish."""
    own = distribution("shardmill")
    if not (origin := json.loads(own.read_text("direct_url.json") or "{}")):
        return f"shardmill=={own.version}"
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    return f"shardmill @ {url}"
