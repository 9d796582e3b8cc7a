"""What would run, what would be reused, and why."""

import os
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.inventory import list_sources, with_contents
from pipeline.leases import close_abandoned_runs
from pipeline.loading import Overrides, check_split
from pipeline.manifests import Recipe, Slot, last_recipe, recipe_of, slot_for
from pipeline.spec import Pipeline, Step
from pipeline.sweeps.variants import shared_steps, variants_of
from pipeline.upkeep.pending import finish_takedowns
from stages.errors import SettingsError
from stages.output import Output
from stages.settings import Reference


@dataclass(frozen=True)
class PlannedStep:
    stage: str
    action: Literal["run", "reuse"]
    reason: str


def plan(
    file: str | os.PathLike[str], *, overrides: Overrides | None = None, until: str | None = None
) -> dict[str, PlannedStep]:
    """Checks a pipeline and its sources, and does none of its work.

    Of a sweep, a step that is not the same in all variants comes once for each, as `STEP[VARIANT]`.
    """
    variants = variants_of(file, overrides)
    close_abandoned_runs(variants[0])
    shared = shared_steps(variants)
    return {
        name if name in shared else f"{name}[{variant.title}]": step
        for variant in variants
        for name, step in survey(variant, until).planned.items()
    }


class Survey(NamedTuple):
    planned: dict[str, PlannedStep]
    outputs: dict[str, Output]
    """Of the steps that are done."""
    identities: dict[str, str]
    """Of those, and of the steps that could run next."""


def survey(pipeline: Pipeline, until: str | None) -> Survey:
    planned, outputs, identities = found = Survey({}, {}, {})
    for step in pipeline.until(until):
        files = list_sources(pipeline, step)
        if waiting := [name for name in step.needs if name not in outputs]:
            reason = f"follows {', '.join(waiting)}"
        elif not pipeline.storage.sizes("latest"):
            reason = "new"  # In an empty root, which saves reading every file.
        else:
            recipe = recipe_of(step, with_contents(pipeline, step, files, remember=False), outputs)
            slot = slot_for(pipeline.storage, recipe.identity)
            identities[step.name] = recipe.identity
            if slot.done:
                outputs[step.name] = slot.done.output
            reason = "unchanged" if slot.done else why_it_runs(pipeline, step, recipe, slot)
        planned[step.name] = PlannedStep(
            step.stage_name, "reuse" if step.name in outputs else "run", reason
        )
    return found


def why_it_runs(pipeline: Pipeline, step: Step, recipe: Recipe, slot: Slot) -> str:
    last = last_recipe(pipeline, step)
    if slot.manifests:
        return "stored files are missing or damaged"
    if last is None or last.stage != recipe.stage:
        return "new"
    if last.revision != recipe.revision:
        return "the stage's code changed"
    inputs = {setting for setting, _ in step.stage.values_of(Reference)}
    changed = [
        "its input" if key in inputs else key
        for key in sorted(recipe.settings.keys() | last.settings.keys())
        if recipe.settings.get(key) != last.settings.get(key)
    ]
    if recipe.sources != last.sources:
        changed.append("its source")
    return f"{', '.join(dict.fromkeys(changed))} changed" if changed else "unfinished"


def finished_output(pipeline: Pipeline, reference: Reference) -> Output:
    check_split(pipeline, reference)
    finish_takedowns(pipeline)
    planned, outputs, _ = survey(pipeline, reference.step)
    if reference.step not in outputs:
        reason = planned[reference.step].reason
        raise SettingsError(
            f"{reference.step} is not up to date ({reason}); run the pipeline first."
            + " For a variant, give its settings with --set."
            * bool(pipeline.document.data.get("sweep"))
        )
    return outputs[reference.step]
