"""`gc`: frees what no kept run, registered model or running job refers to."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

import pyarrow.compute as pc

from cluster.errors import Failure
from pipeline.catalog import identity_of
from pipeline.experiment import Experiment
from pipeline.history import RunRecord, latest_steps
from pipeline.leases import Lease, close_abandoned_runs, hold_lease, live_leases
from pipeline.loading import Overrides
from pipeline.manifests import is_manifest
from pipeline.planner import survey
from pipeline.registry import versions_by_result
from pipeline.spec import Pipeline
from pipeline.sweeps.variants import variants_of
from pipeline.upkeep.contents import CACHES, POOLS, Contents
from stages.errors import SettingsError
from stages.shards import memo
from stages.shards.index import from_parquet

KEEP_TAG = "keep"


@dataclass(frozen=True)
class Garbage:
    what: str
    bytes: int
    paths: list[str]
    """Records come before the files that they name."""
    models: list[str] = field(default_factory=list)
    """The runs whose logged model, a copy of these files, goes with them."""


@dataclass(frozen=True)
class Collection:
    garbage: list[Garbage]
    removed: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.garbage)


def gc(
    file: str | os.PathLike[str],
    *,
    keep: int = 1,
    yes: bool | Callable[[Collection], bool] = False,
    overrides: Overrides | None = None,
) -> Collection:
    """Lists what can go, and removes it if `yes` is true or is a function that approves the list.

    It keeps what the file describes now, the pipeline's last `keep` runs, runs that have the tag
    `keep` in MLflow, registered models, other pipelines' results, and all that those came from.
    """
    variants = variants_of(file, overrides)
    pipeline = variants[0]
    if keep < 0:
        raise SettingsError("keep counts runs, so it cannot be negative.")
    close_abandoned_runs(pipeline)
    shown = _Collector(variants, keep, live_leases(pipeline.storage)).collection()
    if not (yes(shown) if callable(yes) else yes) or not shown.garbage:
        return shown
    with hold_lease(pipeline, removing=True) as lease:
        others = live_leases(pipeline.storage, lease)
        if any(other.removing for other in others):
            raise Failure("Another gc or forget is at work in this root; try again after it.")
        # A run may have started, or come to another step, since the list was made.
        now = _Collector(variants, keep, others).collection()
        approved = {path for item in shown.garbage for path in item.paths}
        garbage = [item for item in now.garbage if approved.issuperset(item.paths)]
        experiment = Experiment.open(pipeline)
        for run_id in (run_id for item in garbage for run_id in item.models):
            experiment.remove_models_of(run_id)
        pipeline.storage.remove_all(path for item in garbage for path in item.paths)
        if not others:  # A writer makes its folder a moment before its file.
            pipeline.storage.prune(["steps", *POOLS, *CACHES, memo.FOLDER])
    return Collection(garbage, True, now.notes)


class _Collector:
    def __init__(self, variants: list[Pipeline], keep: int, leases: list[Lease]) -> None:
        pipeline = variants[0]
        self._pipeline, self._keep, self._is_in_use = pipeline, keep, bool(leases)
        self._contents = Contents.of(pipeline.storage)
        self._catalog = self._contents.catalog
        tokens = {lease.token for lease in leases}
        self._live = [run for run in self._catalog.runs if run.lease in tokens]
        self._current = {
            identity: own.steps[name]
            for own in variants
            for name, identity in survey(own, None).identities.items()
        }

    def collection(self) -> Collection:
        identities = self._kept_identities()
        own = (path for path in self._catalog.manifests if identity_of(path) in identities)
        kept = self._catalog.with_ancestors(
            [*own, *versions_by_result(self._pipeline, self._catalog)]
        )
        garbage = list(self._results(identities | set(map(identity_of, kept))))
        notes = ["A run is under way, so leftovers and caches stay."] if self._is_in_use else []
        if unfinished := self._unfinished_data_steps():
            notes.append(f"All shards stay, since {', '.join(unfinished)} has not finished.")
        else:
            garbage += self._shards(kept)
        if not self._is_in_use:
            listed = {path for item in garbage for path in item.paths}
            loose = [path for path in self._contents.leftovers() if path not in listed]
            garbage.append(self._garbage("leftovers of failed or killed attempts", loose))
            for cache in CACHES:
                paths = sorted(self._contents.below(cache), key=lambda p: not p.endswith(".json"))
                garbage.append(
                    self._garbage(f"{cache}/, a cache that is made again if needed", paths)
                )
        return Collection([item for item in garbage if item.paths], False, notes)

    def _kept_identities(self) -> set[str]:
        pipeline, runs = self._pipeline, self._catalog.runs
        own = [run for run in runs if run.belongs_to(pipeline)]
        tagged = Experiment.open(pipeline).run_ids(f"tags.{KEEP_TAG} LIKE '%'")

        def is_tagged(run: RunRecord) -> bool:
            return not tagged.isdisjoint([run.run_id, *(s.run_id for s in run.steps.values())])

        kept = [run for run in runs if not run.belongs_to(pipeline) or is_tagged(run)]
        kept += [*self._live, *self._latest(own)]
        identities = {identity for run in kept for identity in run.identities.values()}
        if self._keep:  # The last run may have failed, or stopped short of the model.
            identities |= {step.identity for step in latest_steps(pipeline).values()}
        # Whose a result is can be told only from a run's record, so one that has none stays.
        recorded = {identity for run in runs for identity in run.identities.values()}
        unclaimed = set(map(identity_of, self._catalog.files)) - recorded
        return identities | unclaimed | set(self._current)

    def _latest(self, runs: list[RunRecord]) -> list[RunRecord]:
        """A sweep counts as one run, with the latest result of each of its variants."""
        groups = defaultdict[object, dict[str, RunRecord]](dict)
        for run in reversed(runs):
            groups[tuple(run.varied) or run.lease].setdefault(repr(run.varied), run)
        return [run for group in list(groups.values())[: self._keep] for run in group.values()]

    def _unfinished_data_steps(self) -> list[str]:
        """Such a step may take up any shard in the root when it goes on."""
        latest = {run.pipeline: run for run in self._catalog.runs}.values()
        steps = [(name, step) for run in (*latest, *self._live) for name, step in run.steps.items()]
        open_ = [
            (name, step.produces) for name, step in steps if step.status in ("running", "failed")
        ]
        open_ += [
            (step.name, step.stage.produces)
            for identity, step in self._current.items()
            if not ((path := self._catalog.latest(identity)) and self._catalog.is_whole(path))
        ]
        return sorted({name for name, produces in open_ if produces in ("dataset", "links")})

    def _results(self, kept: set[str]) -> Iterator[Garbage]:
        folders = defaultdict[str, list[str]](list)
        for path in sorted(self._catalog.files, key=lambda path: not is_manifest(path)):
            folders[identity_of(path)].append(path)
        busy = {identity for run in self._live for identity in run.identities.values()}
        for identity, paths in folders.items():
            if identity not in kept:
                manifests = filter(None, map(self._catalog.manifests.get, paths))
                models = [own.run_id for own in manifests if own.is_a_model and own.run_id]
                yield replace(self._garbage(self._describe(paths[0]), paths), models=models)
            elif is_manifest(paths[0]) and identity not in busy:
                checkpoints = [path for path in paths if path.split("/")[2] == "checkpoints"]
                yield self._garbage(
                    f"checkpoints of the finished {self._describe(paths[0])}", checkpoints
                )

    def _shards(self, kept: Iterable[str]) -> Iterator[Garbage]:
        storage, contents, needed = self._pipeline.storage, self._contents, set()
        for output in (self._catalog.manifests[path].output for path in kept):
            needed |= {tar.path for tar in output.tars}
            # A rejected sample's image stays too, since a looser rule would fetch it again.
            for part in output.files if output.subsets and output.metrics["rejected"] else ():
                if part.path in contents.sizes:
                    needed |= set(
                        pc.unique(from_parquet(storage.read(part.path), ["tar"])["tar"]).to_pylist()
                    )
        for path, receipt in contents.receipts.items():
            # One without images remembers failures, which would otherwise be asked for again.
            if (
                receipt.tar.path not in needed
                and receipt.has_images
                and not path.startswith("frozen/")
            ):
                paths = [
                    path,
                    *(file.path for file in receipt.files),
                    *storage.walk(memo.folder_of(receipt.tar.path)),
                ]
                yield self._garbage(
                    f"a shard of {receipt.inputs:,} inputs that no kept dataset has", paths
                )
        for path, scan in contents.scans.items():
            if scan.images.path not in needed:
                yield self._garbage(
                    "a scanned archive that no kept crawl has",
                    [path, *(f.path for f in scan.files)],
                )

    def _describe(self, path: str) -> str:
        uses = self._catalog.uses_of(path)
        if not uses:
            return f"result {identity_of(path)[:8]}"
        run, name, step = uses[0]
        return f"{name} ({step.stage}) from {datetime.fromtimestamp(run.started):%Y-%m-%d %H:%M}"

    def _garbage(self, what: str, paths: list[str]) -> Garbage:
        return Garbage(what, sum(self._contents.sizes.get(path, 0) for path in paths), paths)
