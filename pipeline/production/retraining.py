"""The work of one tick."""

import os
from collections.abc import Mapping

from pipeline.loading import Overrides, load
from pipeline.planner import survey
from pipeline.production.ticks import Outcome, Tick, Training
from pipeline.registry import PREFIX
from pipeline.results import RunResult
from pipeline.runner import run_until
from pipeline.spec import Pipeline, Step
from pipeline.sweeps.sweeping import run
from stages.output import Output
from stages.settings import Reference

FROM_INIT = ("size", "image_tower", "sentence_encoder")


def retrain(
    file: str | os.PathLike[str], overrides: Overrides, tick: Tick, address: str | None, quiet: bool
) -> Tick:
    pipeline = load(file, overrides)
    schedule, last = pipeline.schedule, tick.trained
    assert schedule
    if not (schedule.min_new_samples or schedule.warm_start):
        return _after(tick, run(file, overrides=overrides, address=address, quiet=quiet))

    step = pipeline.trained_step
    if not (prepared := run_until(pipeline, step.needs, address, quiet)).ok:
        return _after(tick, prepared)
    found = survey(pipeline, step.name)
    recipe = found.identities[step.name]
    if last and last.recipe == recipe:
        init = last.init
    else:
        wanted = schedule.min_new_samples
        if last and wanted and (new := _new_samples(pipeline, step, found.outputs, last)) < wanted:
            return tick.ended("waiting", f"{new:,} of {wanted:,} new samples")
        init = _champion(pipeline) if schedule.warm_start else None
    if init:
        warm = dict.fromkeys(FROM_INIT) | {"init": init}
        overrides = {**overrides, **{f"{step.name}.{key}": own for key, own in warm.items()}}
    result = run(file, overrides=overrides, address=address, quiet=quiet)
    if result.ok and (model := result.steps[step.name].digest):
        last = Training(recipe=recipe, init=init, model=model)
    return _after(tick, result, trained=last)


def _after(tick: Tick, result: RunResult, **facts: object) -> Tick:
    runs = [variant.steps for variant in result.variants] or [result.steps]
    steps = [pair for own in runs for pair in own.items()]
    notes = [f"{name}: {step.error}" for name, step in steps if step.status == "failed"]
    if result.promotion and result.promotion.is_new:
        notes.append(str(result.promotion))
    worked = notes or any(step.status == "ran" for _, step in steps)
    outcome: Outcome = "failed" if not result.ok else "ran" if worked else "unchanged"
    return tick.ended(outcome, "\n".join(notes), run_id=result.run_id, **facts)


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
