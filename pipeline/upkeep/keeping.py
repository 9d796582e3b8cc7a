"""Which of a root's results are still wanted."""

from collections import defaultdict
from collections.abc import Sequence

from pipeline.catalog import Catalog, identity_of
from pipeline.experiment import Experiment
from pipeline.history import RunRecord, latest_steps
from pipeline.leases import Lease
from pipeline.planner import survey
from pipeline.registry import versions_by_result
from pipeline.spec import Pipeline
from stages.stage import DATA_KINDS

KEEP_TAG = "keep"


class Wanted:
    def __init__(
        self, variants: Sequence[Pipeline], catalog: Catalog, keep: int, leases: Sequence[Lease]
    ) -> None:
        self._pipeline, self._catalog, self._keep = variants[0], catalog, keep
        tokens = {lease.token for lease in leases}
        self._live = [run for run in catalog.runs if run.lease in tokens]
        self._described = {
            identity: own.steps[name]
            for own in variants
            for name, identity in survey(own, None).identities.items()
        }
        self.in_use = {identity for run in self._live for identity in run.identities.values()}
        named = self._named()
        own = (path for path in catalog.manifests if identity_of(path) in named)
        self.manifests = catalog.with_ancestors([*own, *versions_by_result(variants[0], catalog)])
        self.identities = named | set(map(identity_of, self.manifests))

    def unfinished_data_steps(self) -> list[str]:
        """Such a step may take up any shard in the root when it goes on."""
        catalog = self._catalog
        last_runs = {run.pipeline: run for run in catalog.runs}.values()
        names = {
            name
            for run in (*last_runs, *self._live)
            for name, step in run.steps.items()
            if step.produces in DATA_KINDS and step.status in ("running", "failed")
        }
        for identity, step in self._described.items():
            path = catalog.latest(identity)
            if step.stage.produces in DATA_KINDS and not (path and catalog.is_whole(path)):
                names.add(step.name)
        return sorted(names)

    def _named(self) -> set[str]:
        pipeline, runs = self._pipeline, self._catalog.runs
        tagged = Experiment.open(pipeline).run_ids(f"tags.{KEEP_TAG} LIKE '%'")

        def is_tagged(run: RunRecord) -> bool:
            return not tagged.isdisjoint([run.run_id, *(s.run_id for s in run.steps.values())])

        kept = [run for run in runs if not run.belongs_to(pipeline) or is_tagged(run)]
        kept += self._latest([run for run in runs if run.belongs_to(pipeline)])
        identities = {identity for run in kept for identity in run.identities.values()}
        if self._keep:  # The last run may have failed, or stopped short of the model.
            identities |= {step.identity for step in latest_steps(pipeline).values()}
        # Whose a result is can be told only from a run's record, so one that has none stays.
        recorded = {identity for run in runs for identity in run.identities.values()}
        unclaimed = set(map(identity_of, self._catalog.files)) - recorded
        return identities | unclaimed | self.in_use | set(self._described)

    def _latest(self, runs: list[RunRecord]) -> list[RunRecord]:
        """A sweep counts as one run, with the latest result of each of its variants."""
        groups = defaultdict[object, dict[str, RunRecord]](dict)
        for run in reversed(runs):
            groups[tuple(run.varied) or run.lease].setdefault(repr(run.varied), run)
        return [run for group in list(groups.values())[: self._keep] for run in group.values()]
