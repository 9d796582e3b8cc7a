"""The `evaluate` stage."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cluster.listing import File
from cluster.worker import Deferred
from stages.errors import SettingsError, suggest
from stages.evaluate import TASKS
from stages.events import Note
from stages.labels.prompts import DEFAULT_PROMPTS, Prompts
from stages.model_source import ModelName, digest_of_model, model_source_files, place_of
from stages.output import Output
from stages.pretrain.stage import Pretrain
from stages.settings import Reference, as_list
from stages.stage import Context, Kind, Stage


def _is_a_task(task: str) -> str:
    if task not in TASKS:
        raise ValueError(f"there is no task {task}. {suggest(task, TASKS)}")
    return task


Tasks = Annotated[tuple[Annotated[str, AfterValidator(_is_a_task)], ...], BeforeValidator(as_list)]


class Evaluate(Stage):
    """Scores a model on a dataset, and logs pictures of its answers."""

    produces: ClassVar[Kind] = "scores"
    takes: ClassVar[Mapping[str, Kind]] = {"model": "model"}
    revision = 3

    model: ModelName | None = None
    """A `pretrain` step, an exported folder written with a slash as in `./model`,
    `models:/NAME@ALIAS`, or a CLIP or SigLIP model as `hf:ORG/NAME`. `ocr_quality` needs none."""
    from_: Reference = Field(alias="from")
    """The dataset to score on."""
    tasks: Tasks = ()
    """`zero_shot`, `retrieval`, `ocr_quality`, `entity_labelling` and `document_classification`.
    By default the one that suits the data and the other settings."""
    prompts: Prompts = DEFAULT_PROMPTS
    """For `zero_shot`: a class is the mean embedding of these, with its name in place of `{}`."""
    truth: Reference | None = None
    """For `ocr_quality`: an `ocr` step of the same images, with `annotations`."""
    train: Reference | None = None
    """For `entity_labelling` and `document_classification`: the pages to fine-tune a copy on.
    That copy is the step's model, for `predict`."""
    epochs: float | None = Field(None, gt=0)
    """Of fine-tuning. By default 15, and at least 200 steps."""
    ensemble: int = Field(1, ge=1, le=100)
    """How many copies are fine-tuned. Their answers are averaged, which pays on few pages."""
    lr: float | None = Field(None, gt=0)
    """Of fine-tuning. By default its size's own, times 2.5 if the copy is pretrained."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Of fine-tuning."""
    without_pretraining: bool = False
    """Also train the same model from random weights, and report its scores beside the others."""

    @model_validator(mode="after")
    def _has_what_its_tasks_need(self) -> Self:
        if not (self.model or self.truth or self.tasks):
            raise ValueError("name the model to score with model")
        if self.model and self.truth and not self.tasks:
            raise ValueError("model and truth serve different tasks; name them with tasks")
        needed = {setting: task for task in self.tasks for setting in TASKS[task].needs}
        for setting in ("model", "truth", "train") if self.tasks else ():
            if setting in needed and not getattr(self, setting):
                raise ValueError(f"{needed[setting]} needs the setting {setting}")
            if setting not in needed and getattr(self, setting):
                raise ValueError(f"none of these tasks uses {setting}; leave it out")
        return self

    def source_files(self) -> dict[str, list[File]]:
        return model_source_files("model", self.model)

    def check_input(self, setting: str, reference: Reference, earlier: Stage) -> None:
        super().check_input(setting, reference, earlier)
        for task in self.tasks if setting == "from" and earlier.gives_labels is False else ():
            if TASKS[task].needs_labels:
                message = f"{task} needs labels, and {reference.step} has none; name a labels step."
                raise SettingsError(message, setting)
        paged = self.train or self.truth or any(TASKS[task].needs_pages for task in self.tasks)
        if paged and earlier.gives_pages is False:
            raise SettingsError(f"{reference.step} has no pages; name an ocr step.", setting)

    def gives_a_model(self) -> bool:
        return bool(self.train)

    def input_digest(self, reference: Reference, output: Output) -> str:
        # The classes to choose among are those of the whole dataset.
        return output.digest + (reference.part or "")

    def cautions(self, stages: Mapping[str, Stage]) -> list[str]:
        trainer, scored = stages.get(self.model or ""), self.from_
        taught = [*(trainer.from_ if isinstance(trainer, Pretrain) else ()), self.train]
        return [
            f"{self.model} trains on {seen}, so its scores on {scored} are not held out."
            for seen in dict.fromkeys(filter(None, taught))
            if seen.step == scored.step
            and (seen.part == scored.part or None in (seen.part, scored.part))
        ]

    def run(self, context: Context) -> Output:
        model = place_of(self.model, context) if self.model else None
        named = filter(None, (self.from_, self.train, self.truth))
        datasets = {name: context.dataset(name) for name in named}
        work = Deferred(
            "stages.evaluate.job:evaluate", self, model, datasets, context.attempt_folder
        )
        scores: Output = context.cluster.run_group(work, 1, context.log, context.storage)
        return scores.with_metrics(**self._overlap(context)) if self.model else scores

    def _overlap(self, context: Context) -> dict[str, float]:
        from stages.copies.overlap import count_seen

        taught = context.training_data(digest_of_model(self.model or "", context, "model"))
        if taught is None:
            context.log(Note("This root does not know the model's training data, or its overlap."))
            return {}
        scored = context.dataset(self.from_)
        tuned = [context.dataset(self.train)] if self.train else []
        if seen := count_seen(context, scored, [*taught, *tuned]):
            found = f"{seen:,} of these {len(scored):,} images are in the model's training data"
            context.log(Note(f"{found}, or are near-copies; see `decontaminate` in curate."))
        return {"overlap/samples": seen, "overlap/share": seen / len(scored)}
