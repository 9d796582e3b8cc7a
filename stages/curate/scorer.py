"""What a scoring worker does."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from cluster.worker import Worker
from stages.corpus.unknown import Chunk
from stages.embedding import Embedder
from stages.model_source import ModelPlace, load_from
from stages.models.devices import device_of
from stages.models.precision import autocast, compute_dtype
from stages.shards.dataset import checked_images
from stages.shards.index import to_rows
from stages.shards.memo import Memo


class Scorer:
    def __init__(self, worker: Worker, place: ModelPlace, scores: Memo, embeddings: Memo) -> None:
        self._device = device_of(worker)
        self._embedder = Embedder(load_from(place).to(self._device), self._device)
        self._scores, self._embeddings = scores, embeddings

    @torch.inference_mode()
    def __call__(self, chunk: Chunk) -> int:
        pairs = chunk.table()
        with autocast(self._device, compute_dtype("auto", self._device)):
            self._embed_new_images(pairs)
            texts_PD = self._embedder.texts(pairs["text"].to_pylist()).cpu().numpy()
        stored = b"".join(self._embeddings.look_up(pairs).to_pylist())
        images_PD = np.frombuffer(stored, "<f2").reshape(len(pairs), -1)
        self._scores.add(pairs, pa.array((images_PD * texts_PD).sum(1)))
        return len(pairs)

    def _embed_new_images(self, pairs: pa.Table) -> None:
        new = self._embeddings.unknown(pairs)
        places = pc.binary_join_element_wise(new["tar"], new["sha256"], "")
        if len(new := new.take(pc.index_in(pc.unique(places), places))):
            images = checked_images(self._embeddings.storage, to_rows(new))
            vectors = torch.cat(list(self._embedder.images(images))).cpu().numpy().astype("<f2")
            self._embeddings.add(new, pa.array([vector.tobytes() for vector in vectors]))
