"""The work of one tick."""

import os
from collections.abc import Mapping
from typing import Any

from pipeline.loading import Overrides, load
from pipeline.planner import survey
from pipeline.production.ticks import Training
from pipeline.registry import PREFIX
from pipeline.results import RunResult
from pipeline.runner import run_until
from pipeline.spec import Pipeline, Step
from pipeline.sweeps.sweeping import run
from stages.output import Output
from stages.settings import Reference

FROM_INIT = ("size", "image_tower", "sentence_encoder")


def retrain(
    file: str | os.PathLike[str],
    overrides: Overrides,
    last: Training | None,
    address: str | None,
    quiet: bool,
) -> dict[str, Any]:
    """Returns the tick's fields."""
    pipeline = load(file, overrides)
    schedule = pipeline.schedule
    assert schedule
    if not (schedule.min_new_samples or schedule.warm_start):
        return _outcome(run(file, overrides=overrides, address=address, quiet=quiet))

    step = pipeline.trained_step
    prepared = run_until(pipeline, step.needs, address, quiet)
    if not prepared.ok:
        return _outcome(prepared)
    found = survey(pipeline, step.name)
    recipe = found.identities[step.name]
    if last and last.recipe == recipe:
        init = last.init
    elif (
        last
        and (new := _new_samples(pipeline, step, found.outputs, last)) < schedule.min_new_samples
    ):
        return {
            "outcome": "waiting",
            "detail": f"{new:,} of {schedule.min_new_samples:,} new samples",
        }
    else:
        init = _champion(pipeline) if schedule.warm_start else None
    warm = {f"{step.name}.{key}": None for key in FROM_INIT} | {f"{step.name}.init": init}
    result = run(
        file, overrides={**overrides, **warm} if init else overrides, address=address, quiet=quiet
    )
    model = result.steps[step.name].digest if result.ok else None
    return _outcome(result) | (
        {"trained": Training(recipe=recipe, init=init, model=model)} if model else {}
    )


def _outcome(result: RunResult) -> dict[str, Any]:
    steps = [
        *result.steps.items(),
        *(own for variant in result.variants for own in variant.steps.items()),
    ]
    decision = result.promotion
    notes = [f"{name}: {step.error}" for name, step in steps if step.status == "failed"]
    notes += [str(decision)] if decision and decision.is_new else []
    worked = any(step.status == "ran" for _, step in steps) or bool(notes)
    outcome = "failed" if not result.ok else "ran" if worked else "unchanged"
    return {"outcome": outcome, "detail": "\n".join(notes), "run_id": result.run_id}


def _new_samples(
    pipeline: Pipeline, step: Step, outputs: Mapping[str, Output], last: Training
) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    from pipeline.catalog import Catalog
    from stages.shards.dataset import Dataset

    def hashes(datasets: list[Dataset]) -> pa.ChunkedArray:
        parts = (part for dataset in datasets for part in dataset.parts(["sha256"]))
        return pa.chunked_array(
            [own for part in parts for own in part["sha256"].chunks], pa.string()
        )

    taught = [ref for setting, ref in step.stage.values_of(Reference) if setting == "from"]
    now = hashes([Dataset(pipeline.storage, outputs[ref.step], ref.part) for ref in taught])
    before = hashes(Catalog(pipeline.storage).training_data(last.model) or [])
    return len(now) - (pc.sum(pc.is_in(now, before.combine_chunks())).as_py() or 0)


def _champion(pipeline: Pipeline) -> str | None:
    from pipeline.experiment import Experiment
    from pipeline.production.versions import Versions

    assert pipeline.promotion
    champion = Versions(Experiment.open(pipeline), pipeline.promotion.alias).champion()
    return f"{PREFIX}{pipeline.name}/{champion.version}" if champion else None
