"""Models named as `models:/NAME@ALIAS` or `models:/NAME/VERSION`."""

import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from cluster.storage import Storage
from pipeline.spec import Pipeline
from stages.errors import SettingsError
from stages.hashing import digest

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from pipeline.catalog import Catalog

PREFIX = "models:/"


class Pinned(NamedTuple):
    folder: str
    """On this machine, with the model's files."""
    name: str
    """As `models:/NAME/VERSION`."""


def pin(pipeline: Pipeline, name: str) -> Pinned:
    """The version that the name stands for now."""
    from pipeline.experiment import Experiment

    Experiment.open(pipeline)
    return fetch_version(pipeline.tracking_uri, name, pipeline.local_state / "models")


def fetch_version(uri: str, name: str, cache: Path) -> Pinned:
    from pipeline.experiment import client_for

    client = client_for(uri)
    from mlflow import MlflowException, artifacts

    model, at, alias = name.removeprefix(PREFIX).partition("@")
    try:
        if at:
            version = client.get_model_version_by_alias(model, alias)
        else:
            version = client.get_model_version(*model.rpartition("/")[::2])
        folder = cache / digest([version.source, version.creation_timestamp])
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                source = client.get_model_version_download_uri(version.name, version.version)
                artifacts.download_artifacts(source, dst_path=f"{scratch}/model", tracking_uri=uri)
                with suppress(OSError):  # Another run was first.
                    Path(scratch, "model").rename(folder)
    except MlflowException as error:
        raise SettingsError(f"cannot get {name}: {error.message}") from error
    files = next((path.parent for path in folder.rglob("model.safetensors")), folder)
    return Pinned(str(files), f"{PREFIX}{version.name}/{version.version}")


def versions_by_result(pipeline: Pipeline, catalog: "Catalog") -> dict[str, list[str]]:
    """The registered versions of the root's models, as `models:/NAME/VERSION`, by manifest.

    A version is recognised by the run that it names, or by where its files came from.
    """
    from pipeline.catalog import identity_of
    from pipeline.experiment import Experiment, every_page

    by_sign = defaultdict[str | None, list[str]](list)
    for path, manifest in catalog.manifests.items():
        if manifest.is_a_model:
            weights, identity = manifest.output.files[0].sha256, identity_of(path)
            for sign in {manifest.run_id, manifest.parent_run_id, weights, identity} - {None}:
                by_sign[sign].append(path)
    experiment, found = Experiment.open(pipeline), defaultdict[str, list[str]](list)
    for version in every_page(experiment.client.search_model_versions):
        run_id = version.run_id or _source_run(experiment.client, version.source)
        run = experiment.find_run(run_id) if run_id else None
        built_by = run.data.tags.get("shardmill.built_by") if run else None
        signs = [
            *version.source.split("/"),
            _local_weights(version.source),
            built_by,
            run_id,
        ]
        for path in next((by_sign[sign] for sign in signs if sign in by_sign), ()):
            found[path].append(f"{PREFIX}{version.name}/{version.version}")
    return dict(found)


def _source_run(client: "MlflowClient", source: str) -> str | None:
    from mlflow import MlflowException

    if source.startswith("runs:/"):
        return source.split("/")[1]
    with suppress(MlflowException):
        if logged := re.search(r"\bm-[\da-f]{32}\b", source):
            return client.get_logged_model(logged[0]).source_run_id
    return None


def _local_weights(source: str) -> str | None:
    folder = Path(unquote(source.removeprefix("file://")))
    for path in folder.rglob("model.safetensors") if folder.is_absolute() else ():
        return Storage(str(path.parent)).sha256(path.name)
    return None
