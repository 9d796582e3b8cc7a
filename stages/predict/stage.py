"""The `predict` stage."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from cluster.listing import File
from stages.model_source import ModelName, model_source_files
from stages.output import Output
from stages.predict.question import Question
from stages.settings import Reference, Words
from stages.stage import Context, Kind, Stage


class Predict(Question, Stage):
    """Writes a table with a model's answer for every input of a dataset. It is also that dataset
    with the answers added, for later steps to use."""

    produces: ClassVar[Kind] = "dataset"
    takes: ClassVar[Mapping[str, Kind]] = {"model": "model"}

    from_: Reference = Field(alias="from")
    """The dataset to answer for."""
    model: ModelName
    """Named as `evaluate` names one. For documents, the `evaluate` step that fine-tunes it."""
    id_columns: Words = ()
    """The kept columns that the table repeats. By default all of them."""
    format: Literal["parquet", "csv"] = "parquet"
    """`parquet` or `csv`."""
    captions: Literal["replace", "add"] = "replace"
    """Whether a generated caption takes the place of a sample's own, or joins them."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """`bf16` is faster where the hardware has it, and its answers differ slightly."""

    def source_files(self) -> dict[str, list[File]]:
        return model_source_files("model", self.model)

    def input_digest(self, reference: Reference, output: Output) -> str:
        return output.whole_index_digest(reference.part)

    def split_names(self) -> None:
        return None

    def run(self, context: Context) -> Output:
        from stages.predict.build import predict

        return predict(context, self)
