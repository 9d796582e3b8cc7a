"""The `evaluate` stage."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from cluster.listing import File
from cluster.worker import Deferred
from stages.errors import SettingsError, suggest
from stages.evaluate import TASKS
from stages.labels.prompts import DEFAULT_PROMPTS, Prompts
from stages.model_source import ModelName, model_source_files, place_of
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

    model: ModelName
    """A `pretrain` step, an exported folder written with a slash as in `./model`,
    `models:/NAME@ALIAS`, or a CLIP or SigLIP model as `hf:ORG/NAME`."""
    from_: Reference = Field(alias="from")
    """The dataset to score on."""
    tasks: Tasks = ()
    """`zero_shot` and `retrieval`. By default the first for labels and the second for captions."""
    prompts: Prompts = DEFAULT_PROMPTS
    """For `zero_shot`: a class is the mean embedding of these, with its name in place of `{}`."""

    def source_files(self) -> dict[str, list[File]]:
        return model_source_files("model", self.model)

    def check_input(self, setting: str, reference: Reference, earlier: Stage) -> None:
        super().check_input(setting, reference, earlier)
        for task in self.tasks if setting == "from" and earlier.gives_labels is False else ():
            if TASKS[task].needs_labels:
                message = f"{task} needs labels, and {reference.step} has none; name a labels step."
                raise SettingsError(message, setting)

    def input_digest(self, reference: Reference, output: Output) -> str:
        # The classes to choose among are those of the whole dataset.
        return output.digest + (reference.part or "")

    def cautions(self, stages: Mapping[str, Stage]) -> list[str]:
        trainer, scored = stages.get(self.model), self.from_
        return [
            f"{self.model} trains on {seen}, so its scores on {scored} are not held out."
            for seen in (trainer.from_ if isinstance(trainer, Pretrain) else ())
            if seen.step == scored.step
            and (seen.part == scored.part or None in (seen.part, scored.part))
        ]

    def run(self, context: Context) -> Output:
        model = place_of(self.model, context)
        work = Deferred("stages.evaluate.job:evaluate", self, model, context.dataset(self.from_))
        return context.cluster.run_group(work, 1, context.log, context.storage)
