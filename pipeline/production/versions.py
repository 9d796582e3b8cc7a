"""A pipeline's registered model: its versions, and the alias that marks the best."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from mlflow import MlflowException
from mlflow.entities import LoggedModel
from mlflow.entities.model_registry import ModelVersion

from pipeline.experiment import ABSENT, LONGEST_VALUE, Experiment, every_page

DIGEST, REPLACED, DECISION = "shardmill.digest", "shardmill.replaced", "shardmill.decision"


@dataclass(frozen=True)
class Versions:
    experiment: Experiment
    alias: str

    @property
    def name(self) -> str:
        return self.experiment.pipeline.name

    def champion(self) -> ModelVersion | None:
        try:
            return self.experiment.client.get_model_version_by_alias(self.name, self.alias)
        except MlflowException as error:
            if error.error_code not in ABSENT:
                raise
            return None

    def register(self, model: LoggedModel, digest: str, card: str, tags: Mapping[str, str]) -> str:
        """The same weights are one version, however often they are judged."""
        client = self.experiment.client
        with suppress(MlflowException):  # It is there already, or the next call fails too.
            client.create_registered_model(self.name)
        for version in every_page(
            partial(client.search_model_versions, f"tags.`{DIGEST}` = '{digest}'")
        ):
            if version.name == self.name:
                return str(version.version)
        version = client.create_model_version(
            self.name,
            model.artifact_location,
            model.source_run_id,
            {**tags, DIGEST: digest},
            description=card[:LONGEST_VALUE],
            model_id=model.model_id,
        )
        return str(version.version)

    def tag(self, version: str, name: str, text: str) -> None:
        self.experiment.client.set_model_version_tag(self.name, version, name, text[:LONGEST_VALUE])

    def crown(self, version: str) -> None:
        self.experiment.client.set_registered_model_alias(self.name, self.alias, version)
