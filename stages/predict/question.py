"""What can be asked of a model, and what comes back."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import model_validator

from stages.labels.prompts import DEFAULT_PROMPTS, Prompts
from stages.settings import Settings, Words

Task = Literal["caption", "classify", "embed", "search", "read"]


class Question(Settings):
    task: Task | None = None
    """`caption`, `classify`, `embed`, `search`, or `read` for a fine-tuned document model. By
    default `classify` with `labels`, `search` with a `query`, and otherwise the model's own."""
    labels: Words = ()
    """For `classify`: the classes to choose among."""
    prompts: Prompts = DEFAULT_PROMPTS
    """For `classify`: a class is the mean embedding of these, as in `zero_shot`."""
    query: str | None = None
    """For `search`: the sentence that each image is scored against."""

    @model_validator(mode="after")
    def _is_one_question(self) -> Self:
        if self.labels and self.query:
            raise ValueError("labels and query are for different tasks; give one of them")
        for task, name in (("classify", "labels"), ("search", "query")):
            if self.task and (self.task == task) != bool(getattr(self, name)):
                raise ValueError(f"{task} needs {name}, and no other task takes that")
        if self.prompts != DEFAULT_PROMPTS and not self.labels:
            raise ValueError("prompts are for classifying; give labels too")
        if self.labels and (len(set(self.labels)) < 2 or not all(map(str.strip, self.labels))):
            raise ValueError("give two or more labels, none of them empty")
        return self

    @property
    def asked(self) -> Task | None:
        return self.task or ("classify" if self.labels else "search" if self.query else None)


@dataclass(frozen=True)
class Answer:
    """For one image or page. What the task does not give is None."""

    source: str = ""
    page: int | None = None
    caption: str | None = None
    label: str | None = None
    score: float | None = None
    """The label's probability, or for `search` the cosine similarity with the query."""
    embedding: list[float] | None = None
    regions: list[dict[str, Any]] | None = None
    """Of a page: each region's `text`, `box`, `label` and `score`."""
    error: str | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}
