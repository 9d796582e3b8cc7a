"""Refuses a `promote` or `schedule` that does not fit the steps."""

from pipeline.spec import Pipeline
from stages.errors import SettingsError
from stages.settings import Reference


def check_production(pipeline: Pipeline) -> None:
    for key, check in (("promote", _check_promotion), ("schedule", _check_schedule)):
        try:
            check(pipeline)
        except SettingsError as error:
            raise pipeline.document.error([key], f"{key}: {error}") from None


def _check_promotion(pipeline: Pipeline) -> None:
    if not (rule := pipeline.promotion):
        return
    if pipeline.promoted_step and not hasattr(pipeline.steps[rule.step].stage, "model"):
        raise SettingsError(f"{rule.step} needs a setting `model`, so that it can score rivals.")
    if isinstance(rule.baseline, Reference):
        raise SettingsError("the baseline is hf:ORG/NAME, or a folder written with a slash.")
    if set(pipeline.name) & set("/:@"):
        raise SettingsError("the pipeline's name is the model's, and cannot have / : or @ in it.")


def _check_schedule(pipeline: Pipeline) -> None:
    schedule = pipeline.schedule
    if not schedule or not (schedule.warm_start or schedule.min_new_samples):
        return
    if pipeline.document.data.get("sweep"):
        raise SettingsError("warm_start and min_new_samples follow one model, and not a sweep.")
    trained = pipeline.trained_step
    if schedule.warm_start and not (pipeline.promotion and pipeline.promoted_step == trained):
        raise SettingsError(
            f"warm_start needs a `promote` that judges the model of {trained.name}."
        )
