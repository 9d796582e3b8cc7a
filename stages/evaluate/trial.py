"""One model on one dataset. Tasks share its embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stages.embedding import Embedder, views_of
from stages.evaluate.stage import Evaluate
from stages.events import Artifact, Log, Progress
from stages.images.sheet import contact_sheet
from stages.model_source import ModelPlace, load_from
from stages.models.method import Model
from stages.shards.dataset import Dataset
from stages.shards.index import Row

SCORES_PER_CHUNK = 1 << 24


@dataclass
class Trial:
    settings: Evaluate
    place: ModelPlace | None
    datasets: Mapping[str, Dataset]
    device: torch.device
    log: Log
    tuned: dict[str, tuple[Sequence[str], Sequence[Any]]] = field(default_factory=dict)
    """The classes and the fine-tuned copies that its tasks made, for pages and for regions."""

    @cached_property
    def model(self) -> Model:
        assert self.place, "The settings name a model for every task that needs one."
        return load_from(self.place).to(self.device)

    @property
    def dataset(self) -> Dataset:
        return self.datasets[self.settings.from_]

    @property
    def training(self) -> Dataset:
        return self.datasets[self.settings.train or ""]

    @property
    def truth(self) -> Dataset:
        return self.datasets[self.settings.truth or ""]

    @cached_property
    def rows(self) -> list[Row]:
        return list(self.dataset.rows())

    @cached_property
    def image_embeddings(self) -> Tensor:
        embeddings, done = [], 0
        for batch in self.embedder.images(self.dataset.images(self.rows)):
            embeddings.append(batch)
            done += len(batch)
            self.log(Progress(done, len(self.rows), f"{done:,} of {len(self.rows):,} images"))
        return torch.cat(embeddings)

    def images(self, rows: Sequence[Row]) -> Tensor:
        return views_of(self.dataset.images(rows), self.model.config.image_size, self.device)

    def show(
        self,
        name: str,
        rows: Sequence[Row],
        texts: Sequence[Sequence[str]],
        quoted: Sequence[Row] = (),
    ) -> None:
        """`quoted` are other samples, of which only the text appears."""
        sheet = contact_sheet(self.dataset.images(rows), texts)
        self.log(Artifact(name, sheet, [row.key for row in (*rows, *quoted)]))

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.model, self.device)


def nearest(queries_QD: Tensor, candidates_CD: Tensor, count: int) -> Tensor:
    """Each query's best candidates in order, without holding all the scores at once."""
    chunks = queries_QD.split(max(1, SCORES_PER_CHUNK // len(candidates_CD)))
    count = min(count, len(candidates_CD))
    return torch.cat([(chunk @ candidates_CD.T).topk(count).indices for chunk in chunks]).cpu()
