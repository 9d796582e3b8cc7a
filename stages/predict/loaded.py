"""A model in this process, which takes files as users have them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import ValidationError

from stages.batching import batched
from stages.embedding import images_per_batch
from stages.errors import Rejected, SettingsError
from stages.model_source import ModelPlace, load_from
from stages.predict.predictor import Predictor, Prepared
from stages.predict.preparing import Input, as_images, as_pages, contents_of
from stages.predict.question import Answer, Question


class LoadedModel:
    def __init__(self, place: ModelPlace) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._predictor = Predictor(load_from(place), device)

    @property
    def tasks(self) -> Sequence[str]:
        """Those that it can do, its usual one first."""
        return self._predictor.tasks

    def predict(self, inputs: Input | Iterable[Input], **question: Any) -> list[Answer]:
        """An answer for each image or page, in order; for a `query`, the best first.

        The keywords are `task`, `labels`, `prompts` and `query`, as in the `predict` stage.
        """
        answers = list(self.stream(inputs, **question))
        if question.get("query"):
            answers.sort(key=lambda answer: 2 if answer.score is None else -answer.score)
        return answers

    def stream(self, inputs: Input | Iterable[Input], **question: Any) -> Iterator[Answer]:
        """The same a batch at a time, and always in order."""
        predictor, asked = self._predictor, _question_from(question)
        config, reads = predictor.model.config, predictor.task_for(asked) == "read"
        contents = contents_of(inputs, reads)
        items = (as_pages if reads else as_images)(contents, config.stored_with)
        for batch in batched(items, images_per_batch(config.image_size)):
            usable = (item.sample for item in batch if isinstance(item.sample, Prepared))
            answers = predictor.answer(asked, usable)
            for source, page, sample in batch:
                fault = sample.summary if isinstance(sample, Rejected) else None
                answer = Answer(error=fault) if fault else next(answers)
                yield replace(answer, source=source, page=page)

    def embed_texts(self, texts: Sequence[str]) -> list[list[float]]:
        """Unit vectors, in the space of the images' embeddings."""
        return self._predictor.embed_texts([texts] if isinstance(texts, str) else texts)


def _question_from(given: dict[str, Any]) -> Question:
    try:
        return Question(**{name: x for name, x in given.items() if x is not None and len(x)})
    except ValidationError as error:
        fault = error.errors()[0]
        message = fault["msg"].removeprefix("Value error, ")
        raise SettingsError(": ".join([*map(str, fault["loc"][:1]), f"{message}."])) from None
