"""Runs a sweep's variants side by side, each in a thread, on one cluster."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from cluster.session import Cluster
from pipeline.company import Company
from pipeline.display import Display
from pipeline.loading import Overrides
from pipeline.planner import survey
from pipeline.quiet import redact
from pipeline.results import RunResult, Variant
from pipeline.runner import run_on, run_until
from pipeline.spec import Pipeline
from pipeline.sweeps.variants import shared_steps, variants_of
from pipeline.upkeep.pending import finish_takedowns
from stages.errors import SettingsError

MOST_AT_ONCE_PER_MACHINE = 4
"""Without GPUs. Each may keep a quarter of the memory's worth of decoded images."""

Grid = Mapping[str, object]


def run(
    file: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
    until: str | None = None,
    address: str | None = None,
    parallel: int | None = None,
    quiet: bool = False,
) -> RunResult:
    """Raises SettingsError, before any work, if the request is wrong.

    A step that fails raises nothing: see `ok` and each step's `error`. Steps that do not need it
    still run. If the file has a sweep, `parallel` of its variants run at a time.
    """
    return _run_variants(variants_of(file, overrides), until, address, parallel, quiet)


def _run_variants(
    variants: Sequence[Pipeline],
    until: str | None,
    address: str | None,
    parallel: int | None,
    quiet: bool,
) -> RunResult:
    first = variants[0]
    if not first.varied:
        return run_until(first, [until], address, quiet)
    if parallel is not None and parallel < 1:
        raise SettingsError("parallel counts variants, so it must be at least 1.")
    finish_takedowns(first)
    has_work = not all(_is_done(own, until) for own in variants)
    with Cluster(address, [str(first.folder)]) as cluster:
        # However few are left, each gets the part that the others had, so that their costs compare.
        at_once = (
            min(len(variants), parallel or _room_for(variants, until, cluster)) if has_work else 1
        )
        part = cluster.shared_by(at_once)
        company = Company(shared_steps(variants), cluster)
        results = _run_all(variants, until, part, company, at_once, quiet)
    shared = {
        name: min((own.steps[name] for own in results), key=lambda step: step.status == "cached")
        for name in results[0].steps
        if name in company.shared_steps
    }
    described = [
        Variant(own.varied, r.run_id, r.steps) for own, r in zip(variants, results, strict=True)
    ]
    return RunResult(None, redact(first.tracking_uri), shared, described)


def sweep(
    file: str | os.PathLike[str],
    settings: Grid | Sequence[Grid] | None = None,
    *,
    overrides: Overrides | None = None,
    until: str | None = None,
    address: str | None = None,
    parallel: int | None = None,
    quiet: bool = False,
) -> RunResult:
    """As `run`, with `settings` in place of the file's `sweep`."""
    given = {**(overrides or {}), **({"sweep": settings} if settings else {})}
    variants = variants_of(file, given)
    if not variants[0].varied:
        raise SettingsError(
            "Say what to vary, such as model.lr=3e-4,1e-3, or add `sweep` to the file."
        )
    return _run_variants(variants, until, address, parallel, quiet)


def _is_done(variant: Pipeline, until: str | None) -> bool:
    return all(step.action == "reuse" for step in survey(variant, until).planned.values())


def _room_for(variants: Sequence[Pipeline], until: str | None, cluster: Cluster) -> int:
    needs = [step.stage.workers_side_by_side() for own in variants for step in own.until(until)]
    if len(variants) < 2 or None in needs:
        return 1
    cpus, gpus, per_node = cluster.resources()
    most = gpus or MOST_AT_ONCE_PER_MACHINE * -(-cpus // per_node)
    return max(1, min(most, (gpus or cpus) // max(filter(None, needs))))


def _run_all(
    variants: Sequence[Pipeline],
    until: str | None,
    cluster: Cluster,
    company: Company,
    at_once: int,
    quiet: bool,
) -> list[RunResult]:
    width = max(len(own.title) for own in variants)

    def run_one(variant: Pipeline) -> RunResult:
        display = Display(list(variant.steps), quiet, prefix=f"{variant.title.ljust(width)}  ")
        return run_on(variant, [until], cluster, display, company)

    if at_once == 1:
        return list(map(run_one, variants))
    import pipeline.experiment  # noqa: F401  (Threads that import MLflow at once can deadlock.)

    with ThreadPoolExecutor(at_once) as threads:
        try:
            return list(threads.map(run_one, variants))
        except BaseException:
            cluster.stop()
            threads.shutdown(cancel_futures=True)
            raise
