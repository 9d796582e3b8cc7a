"""`verify`: reads every stored file against its checksum, and rebuilds just what is damaged."""

import os
import posixpath
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from cluster.errors import Failure
from cluster.session import Cluster
from cluster.storage import Storage, Stored
from pipeline.history import latest_steps
from pipeline.leases import hold_lease, wait_for_removals
from pipeline.loading import Overrides, load
from pipeline.results import RunResult
from pipeline.runner import run_until
from pipeline.spec import Pipeline
from pipeline.upkeep.contents import Contents
from pipeline.upkeep.pending import finish_takedowns
from stages.batching import batched
from stages.output import Output
from stages.shards.dataset import Dataset
from stages.shards.pool import Pool

FILES_PER_TASK = 64


@dataclass(frozen=True)
class Damage:
    path: str
    fault: str
    """`missing` or `changed`."""
    steps: dict[str, int | None]
    """Those that need it, each with the shard's number there if it is a shard."""


@dataclass(frozen=True)
class Verification:
    files: int
    bytes: int
    shards: dict[str, list[str]]
    """Each step's tars. A tar's place in its list is its number for `reprocess`."""
    damaged: list[Damage]
    repair: RunResult | None
    ok: bool
    """Whether all is whole now."""


def verify(
    file: str | os.PathLike[str],
    *,
    repair: bool = False,
    overrides: Overrides | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Verification:
    """Checks every shard in the root, and the other files of the pipeline's latest results.

    `repair` keeps each image that is still whole, and reads or fetches only the others again.
    """
    pipeline = load(file, overrides)
    finish_takedowns(pipeline)
    with hold_lease(pipeline):
        wait_for_removals(pipeline.storage, lambda: None)
        contents = Contents.of(pipeline.storage)
        outputs = _latest_outputs(pipeline, contents)
        stored = contents.shard_files
        for output in [*outputs.values(), *(own.output for own in contents.frozen.values())]:
            stored += output.stored
        files = list(dict.fromkeys(stored))
        with Cluster(address) as cluster:
            check = partial(_faults, pipeline.storage)
            found = cluster.in_order(check, batched(files, FILES_PER_TASK), spread=bool(address))
            faults = {path: fault for own in found for path, fault in own.items()}
        damaged = [Damage(path, fault, _users(path, outputs)) for path, fault in faults.items()]
        if repair:
            _clear_away(contents, set(faults), outputs)
    steps = list(dict.fromkeys(step for damage in damaged for step in damage.steps))
    result = run_until(pipeline, steps, address, quiet) if repair and steps else None
    tars = {name: [tar.path for tar in own.tars] for name, own in outputs.items() if own.subsets}
    ok = not damaged or (repair and (not result or result.ok))
    return Verification(len(files), sum(file.size for file in files), tars, damaged, result, ok)


def _latest_outputs(pipeline: Pipeline, contents: Contents) -> dict[str, Output]:
    catalog = contents.catalog
    paths = {name: catalog.latest(step.identity) for name, step in latest_steps(pipeline).items()}
    return {name: catalog.manifests[path].output for name, path in paths.items() if path}


def _faults(storage: Storage, files: list[Stored]) -> dict[str, str]:
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(storage.sha256, [file.path for file in files]))
    pairs = zip(files, found, strict=True)
    return {f.path: "changed" if sha256 else "missing" for f, sha256 in pairs if sha256 != f.sha256}


def _users(path: str, outputs: Mapping[str, Output]) -> dict[str, int | None]:
    return {
        name: next((number for number, tar in enumerate(output.tars) if tar.path == path), None)
        for name, output in outputs.items()
        if path in (file.path for file in output.stored)
    }


def _clear_away(contents: Contents, damaged: set[str], outputs: Mapping[str, Output]) -> None:
    """Leaves each damaged file missing, which is what makes a run rebuild it."""
    storage = contents.storage
    for path in sorted(damaged):
        if path.startswith("frozen/"):
            remedy = "restore it, or remove its folder and give freeze_test another name"
            raise Failure(f"{path} is part of a frozen test set, which nothing rebuilds; {remedy}.")
    for path, receipt in contents.receipts.items():
        if receipt.tar.path in damaged:
            pool = Pool.open(storage, posixpath.dirname(path))
            if receipt.index.path not in damaged and pool.folder != "shards":
                pool.salvage(receipt)
            pool.discard(path, receipt)
        elif receipt.index.path in damaged:
            whole = (
                own for own in outputs.values() if damaged.isdisjoint(f.path for f in own.files)
            )
            users = (Dataset(storage, own) for own in whole if receipt.tar in own.tars)
            rows = {r.offset: r for own in users for r in own.rows() if r.tar == receipt.tar.path}
            receipt.with_rows(storage, path, list(rows.values()), receipt.tar)
    storage.remove_all(damaged)
