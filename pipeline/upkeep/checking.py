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
from pipeline.inventory import list_sources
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
from stages.shards.index import Row
from stages.shards.pool import COPIES, Pool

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
    """Checks every shard in the root, and the other files of each pipeline's latest results.

    `repair` keeps each image that is still whole, and reads or fetches only the others again.
    """
    pipeline = load(file, overrides)
    finish_takedowns(pipeline)
    with hold_lease(pipeline):
        wait_for_removals(pipeline.storage)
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
        # A step depends on a shard's index through its tar.
        tars = {receipt.index.path: receipt.tar.path for receipt in contents.receipts.values()}
        damaged = [Damage(p, fault, _users(tars.get(p, p), outputs)) for p, fault in faults.items()]
        steps = [name for name in pipeline.steps if any(name in own.steps for own in damaged)]
        if repair and damaged:
            for step in pipeline.until(*steps) if steps else ():
                list_sources(pipeline, step)  # Nothing goes unless it can be made again.
            _clear_away(contents, set(faults))
    result = run_until(pipeline, steps, address, quiet) if repair and steps else None
    shards = {name: [tar.path for tar in own.tars] for name, own in outputs.items() if own.subsets}
    all_ours = all(name in pipeline.steps for damage in damaged for name in damage.steps)
    ok = not damaged or (repair and all_ours and (not result or result.ok))
    return Verification(len(files), sum(file.size for file in files), shards, damaged, result, ok)


def _latest_outputs(pipeline: Pipeline, contents: Contents) -> dict[str, Output]:
    """Another pipeline's step is named `PIPELINE/STEP`."""
    catalog = contents.catalog
    steps = {
        name if run.pipeline == pipeline.name else f"{run.pipeline}/{name}": step.identity
        for run in catalog.runs
        for name, step in run.steps.items()
        if step.status in ("ran", "cached")
        and (name in pipeline.steps or run.pipeline != pipeline.name)
    }
    paths = {name: catalog.latest(identity) for name, identity in steps.items()}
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


def _clear_away(contents: Contents, damaged: set[str]) -> None:
    """Leaves each damaged file missing, which is what makes a run rebuild it."""
    storage = contents.storage
    for path in sorted(damaged):
        if path.startswith("frozen/"):
            remedy = "restore it, or remove its folder and give freeze_test another name"
            raise Failure(f"{path} is part of a frozen test set, which nothing rebuilds; {remedy}.")
    for path, receipt in contents.receipts.items():
        if not damaged.isdisjoint(file.path for file in receipt.files):
            pool = Pool.open(storage, posixpath.dirname(path))
            if pool.folder != COPIES:  # Those are copied again from the step's input.
                has_index = receipt.index.path not in damaged
                rows = (
                    receipt.rows(storage) if has_index else _rows_in(receipt.tar, contents, damaged)
                )
                pool.salvage(receipt.tar, rows)
            pool.discard(path, receipt)
    storage.remove_all(damaged)


def _rows_in(tar: Stored, contents: Contents, damaged: set[str]) -> list[Row]:
    """From the datasets, where the shard's own index is lost. The oldest are nearest the source."""
    rows: dict[int, Row] = {}
    present = contents.sizes.keys() - damaged
    for output in contents.outputs.values():
        if tar in output.tars and all(f.path in present for f in output.files):
            for row in Dataset(contents.storage, output).all_rows():
                if row.tar == tar.path:
                    rows.setdefault(row.offset, row._replace(reason="", detail=""))
    return list(rows.values())
