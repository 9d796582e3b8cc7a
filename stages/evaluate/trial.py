"""One model on one dataset. Tasks share its embeddings."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from cluster.errors import Failure
from stages.batching import batched
from stages.errors import Rejected
from stages.evaluate.stage import Evaluate
from stages.events import Artifact, Log, Progress
from stages.images.canvas import central_view
from stages.images.sheet import contact_sheet
from stages.model_source import ModelPlace, load_from
from stages.models.method import Embeds, Method
from stages.shards.dataset import Dataset
from stages.shards.index import Row

PIXELS_PER_BATCH = 1 << 21
TEXTS_PER_BATCH = 512
SCORES_PER_CHUNK = 1 << 24


@dataclass
class Trial:
    settings: Evaluate
    place: ModelPlace | None
    datasets: Mapping[str, Dataset]
    device: torch.device
    log: Log

    @cached_property
    def model(self) -> Method:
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
        batch_size = max(16, min(256, PIXELS_PER_BATCH // self.model.config.image_size**2))
        for rows in batched(self.rows, batch_size):
            embeddings.append(self._embedder.embed_images(self.images(rows)))
            done += len(rows)
            self.log(Progress(done, len(self.rows), f"{done:,} of {len(self.rows):,} images"))
        if not (whole := torch.cat(embeddings)).isfinite().all():
            raise Failure("The model's embeddings are not finite; its training diverged.")
        return whole

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return torch.cat(list(map(self._embedder.embed_texts, batched(texts, TEXTS_PER_BATCH))))

    def images(self, rows: Sequence[Row]) -> Tensor:
        view = partial(central_view, image_size=self.model.config.image_size)
        try:
            with ThreadPoolExecutor(
                torch.get_num_threads() if self.device.type == "cuda" else 1
            ) as threads:
                views = list(threads.map(view, self.dataset.images(rows)))
        except Rejected as error:
            raise Failure(
                f"A stored image is damaged ({error.reason}), in or near {rows[0].tar}."
            ) from error
        return torch.from_numpy(np.stack(views)).to(self.device)

    def show(self, name: str, rows: Sequence[Row], texts: Sequence[Sequence[str]]) -> None:
        self.log(Artifact(name, contact_sheet(self.dataset.images(rows), texts)))

    @property
    def _embedder(self) -> Embeds:
        if not isinstance(self.model, Embeds):
            raise Failure(
                "This model does not embed images and texts; for a document model, give `train`."
            )
        return self.model


def nearest(queries_QD: Tensor, candidates_CD: Tensor, count: int) -> Tensor:
    """Each query's best candidates in order, without holding all the scores at once."""
    chunks = queries_QD.split(max(1, SCORES_PER_CHUNK // len(candidates_CD)))
    count = min(count, len(candidates_CD))
    return torch.cat([(chunk @ candidates_CD.T).topk(count).indices for chunk in chunks]).cpu()
