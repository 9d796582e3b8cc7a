"""`gc`: frees what no kept run, registered model or running job refers to."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

import pyarrow.compute as pc

from cluster.errors import Failure
from pipeline.catalog import Catalog, identity_of
from pipeline.experiment import Experiment
from pipeline.leases import Lease, close_abandoned_runs, hold_lease, live_leases
from pipeline.loading import Overrides
from pipeline.manifests import is_manifest
from pipeline.spec import Pipeline
from pipeline.sweeps.variants import variants_of
from pipeline.upkeep.contents import CACHES, POOLS, Contents
from pipeline.upkeep.keeping import Wanted
from stages.errors import SettingsError
from stages.shards import memo
from stages.shards.index import from_parquet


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
    shown = _collection(variants, keep, live_leases(pipeline.storage))
    if not (yes(shown) if callable(yes) else yes) or not shown.garbage:
        return shown
    with hold_lease(pipeline, removing=True) as lease:
        others = live_leases(pipeline.storage, lease)
        if any(other.removing for other in others):
            raise Failure("Another gc or forget is at work in this root; try again after it.")
        # A run may have started, or come to another step, since the list was made.
        now = _collection(variants, keep, others)
        approved = {path for item in shown.garbage for path in item.paths}
        garbage = [item for item in now.garbage if approved.issuperset(item.paths)]
        experiment = Experiment.open(pipeline)
        for run_id in (run_id for item in garbage for run_id in item.models):
            experiment.remove_models_of(run_id)
        pipeline.storage.remove_all(path for item in garbage for path in item.paths)
        if not others:  # A writer makes its folder a moment before its file.
            pipeline.storage.prune(["steps", *POOLS, *CACHES, memo.FOLDER])
    return Collection(garbage, True, now.notes)


def _collection(variants: list[Pipeline], keep: int, leases: list[Lease]) -> Collection:
    contents = Contents.of(variants[0].storage)
    wanted = Wanted(variants, contents.catalog, keep, leases)
    garbage, notes = list(_results(contents, wanted)), []
    if unfinished := wanted.unfinished_data_steps():
        notes.append(f"All shards stay, since {', '.join(unfinished)} has not finished.")
    else:
        garbage += _shards(contents, _tars_of(contents, wanted.manifests))
    if leases:
        notes.append("A run is under way, so leftovers and caches stay.")
    else:
        listed = {path for item in garbage for path in item.paths}
        loose = [path for path in contents.leftovers() if path not in listed]
        garbage.append(_garbage(contents, "leftovers of failed or killed attempts", loose))
        for cache in CACHES:
            paths = sorted(contents.below(cache), key=lambda path: not path.endswith(".json"))
            garbage.append(_garbage(contents, f"{cache}/, a cache that can be made again", paths))
    return Collection([item for item in garbage if item.paths], False, notes)


def _results(contents: Contents, wanted: Wanted) -> Iterator[Garbage]:
    catalog, folders = contents.catalog, defaultdict[str, list[str]](list)
    for path in sorted(catalog.files, key=lambda path: not is_manifest(path)):
        folders[identity_of(path)].append(path)
    for identity, paths in folders.items():
        name = _describe(catalog, paths[0])
        if identity not in wanted.identities:
            manifests = filter(None, map(catalog.manifests.get, paths))
            models = [own.run_id for own in manifests if own.is_a_model and own.run_id]
            yield replace(_garbage(contents, name, paths), models=models)
        elif is_manifest(paths[0]) and identity not in wanted.in_use:
            checkpoints = [path for path in paths if path.split("/")[2] == "checkpoints"]
            yield _garbage(contents, f"checkpoints of the finished {name}", checkpoints)


def _tars_of(contents: Contents, manifests: Iterable[str]) -> set[str]:
    """With those of rejected samples, which a looser rule would otherwise fetch again."""
    tars = set[str]()
    for output in (contents.catalog.manifests[path].output for path in manifests):
        tars.update(tar.path for tar in output.tars)
        if output.subsets and output.metrics["rejected"]:
            for part in (part for part in output.files if part.path in contents.sizes):
                index = from_parquet(contents.storage.read(part.path), ["tar"])
                tars.update(pc.unique(index["tar"]).to_pylist())
    return tars


def _shards(contents: Contents, needed: set[str]) -> Iterator[Garbage]:
    for path, receipt in contents.receipts.items():
        # One without images remembers failures, which would otherwise be asked for again.
        if receipt.tar.path in needed or not receipt.has_images or path.startswith("frozen/"):
            continue
        memos = contents.storage.walk(memo.folder_of(receipt.tar.path))
        what = f"a shard of {receipt.inputs:,} inputs that no kept dataset has"
        yield _garbage(contents, what, [path, *(file.path for file in receipt.files), *memos])
    for path, scan in contents.scans.items():
        if scan.images.path not in needed:
            paths = [path, *(file.path for file in scan.files)]
            yield _garbage(contents, "a scanned archive that no kept crawl has", paths)


def _describe(catalog: Catalog, path: str) -> str:
    for run, name, step in catalog.uses_of(path):
        return f"{name} ({step.stage}) from {datetime.fromtimestamp(run.started):%Y-%m-%d %H:%M}"
    return f"result {identity_of(path)[:8]}"


def _garbage(contents: Contents, what: str, paths: list[str]) -> Garbage:
    return Garbage(what, sum(contents.sizes.get(path, 0) for path in paths), paths)
