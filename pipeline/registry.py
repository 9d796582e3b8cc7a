"""Models named as `models:/NAME@ALIAS` or `models:/NAME/VERSION`."""

import tempfile
from contextlib import suppress
from pathlib import Path

from pipeline.spec import Pipeline
from stages.errors import SettingsError
from stages.hashing import digest

PREFIX = "models:/"


def pin(pipeline: Pipeline, name: str) -> str:
    """A local folder with the files of the version that the name stands for now."""
    from pipeline.experiment import Experiment

    client = Experiment.open(pipeline).client
    from mlflow import MlflowException, artifacts

    model, at, alias = name.removeprefix(PREFIX).partition("@")
    try:
        if at:
            version = client.get_model_version_by_alias(model, alias)
        else:
            version = client.get_model_version(*model.rpartition("/")[::2])
        folder = (
            pipeline.local_state / "models" / digest([version.source, version.creation_timestamp])
        )
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                source = client.get_model_version_download_uri(version.name, version.version)
                artifacts.download_artifacts(
                    source, dst_path=f"{scratch}/model", tracking_uri=pipeline.tracking_uri
                )
                with suppress(OSError):  # Another run was first.
                    Path(scratch, "model").rename(folder)
    except MlflowException as error:
        raise SettingsError(f"cannot get {name}: {error.message}") from error
    return str(next((path.parent for path in folder.rglob("model.safetensors")), folder))
