"""Answers for images and pages in the form in which datasets store them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from stages.batching import batched
from stages.embedding import Embedder, images_per_batch, views_of
from stages.errors import SettingsError
from stages.labels.names import class_name
from stages.models.method import Captions, Embeds, Model
from stages.predict.question import Answer, Question, Task

OBJECTIVES = {"caption": "caption"} | dict.fromkeys(("classify", "embed", "search"), "contrastive")


class Prepared(NamedTuple):
    image: bytes
    layout: str = ""


class Predictor:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self._device = model.to(device).eval(), device
        self._vectors = lru_cache(8)(self._vectors_for)

    @cached_property
    def tasks(self) -> list[Task]:
        """Those that it can do, its usual one first."""
        model, able = self.model, list[Task]()
        able += ["caption"] if isinstance(model, Captions) else []
        able += ["embed", "classify", "search"] if isinstance(model, Embeds) else []
        able = [task for task in able if OBJECTIVES[task] not in model.config.untrained]
        return ["read"] if hasattr(model, "read_page") else able

    def task_for(self, question: Question) -> Task:
        if not self.tasks:
            remedy = "Name the `evaluate` step that fine-tunes it, or an export of that step."
            raise SettingsError(f"This model gives no answers as it is. {remedy}", "model")
        if (task := question.asked or self.tasks[0]) not in self.tasks:
            message = f"This model was not trained to {task}; it can {', '.join(self.tasks)}."
            raise SettingsError(message, "task")
        return task

    @torch.inference_mode()
    def answer(self, question: Question, samples: Iterable[Prepared]) -> Iterator[Answer]:
        task = self.task_for(question)
        for batch in batched(samples, images_per_batch(self.model.config.image_size)):
            if task == "read":
                from stages.predict.pages import read_pages

                yield from read_pages(self.model, batch, self._device)
            else:
                yield from self._of_images(task, question, [sample.image for sample in batch])

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> list[list[float]]:
        self.task_for(Question(task="embed"))
        return self._embedder.texts(texts).tolist() if texts else []

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self.model, self._device)

    def _of_images(self, task: Task, question: Question, images: list[bytes]) -> list[Answer]:
        if task == "caption":
            assert isinstance(self.model, Captions)
            views = views_of(images, self.model.config.image_size, self._device)
            return [Answer(caption=text) for text in self.model.caption(views)]
        images_BD = torch.cat(list(self._embedder.images(images)))
        if task == "embed":
            return [Answer(embedding=vector) for vector in images_BD.tolist()]
        cosines_BC = images_BD @ self._vectors(question).T
        if task == "search":
            return [Answer(score=score) for score in cosines_BC[:, 0].tolist()]
        chances, best = (self._embedder.scale * cosines_BC).softmax(1).max(1)
        labels = list(dict.fromkeys(question.labels))
        pairs = zip(best.tolist(), chances.tolist(), strict=True)
        return [Answer(label=labels[number], score=chance) for number, chance in pairs]

    def _vectors_for(self, question: Question) -> Tensor:
        if question.query:
            return self._embedder.texts([question.query])
        names = [class_name(own, {}, whole=True) or own for own in dict.fromkeys(question.labels)]
        return self._embedder.classes(names, question.prompts)
