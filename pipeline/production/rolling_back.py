import os

from mlflow import MlflowException

from cluster.storage import unique_name
from pipeline.experiment import Experiment
from pipeline.leases import claiming
from pipeline.loading import Overrides, load
from pipeline.production import decisions
from pipeline.production.versions import DECISION, REPLACED, Versions
from pipeline.results import Decision
from stages.errors import SettingsError


def rollback(
    file: str | os.PathLike[str], *, to: int | None = None, overrides: Overrides | None = None
) -> Decision:
    """Gives the alias back to the version that the champion replaced, or to the version `to`."""
    pipeline = load(file, overrides)
    versions = Versions(
        Experiment.open(pipeline), pipeline.promotion.alias if pipeline.promotion else "champion"
    )
    with claiming(pipeline, "promotion", wait=True):
        if not (champion := versions.champion()):
            raise SettingsError(f"{versions.name} has no {versions.alias} to roll back.")
        if not (target := champion.tags.get(REPLACED) if to is None else str(to)):
            raise SettingsError(
                f"Version {champion.version} replaced no other; name one with --to."
            )
        try:
            versions.crown(target)
        except MlflowException as error:
            raise SettingsError(f"Cannot go back to version {target}: {error.message}") from error
        decision = Decision(
            "rolled back", f"to version {target}, on request", str(champion.version), target
        )
        versions.tag(str(champion.version), DECISION, f"{decision.status}: {decision.reason}")
        decisions.record(pipeline, f"rollback-{unique_name()}", decision)
    return decision
