"""What a predicting worker does."""

import pyarrow as pa

from cluster.worker import Worker
from stages.corpus.unknown import Chunk
from stages.model_source import ModelPlace, load_from
from stages.models.devices import device_of
from stages.models.precision import autocast, compute_dtype
from stages.predict.predictor import Predictor, Prepared
from stages.predict.question import Question
from stages.shards.dataset import stored_images
from stages.shards.index import to_rows
from stages.shards.memo import Memo


class Answerer:
    def __init__(
        self, worker: Worker, place: ModelPlace, question: Question, precision: str, memo: Memo
    ) -> None:
        self._device, self._question, self._memo = device_of(worker), question, memo
        self._dtype = compute_dtype(precision, self._device)
        self._predictor = Predictor(load_from(place), self._device)

    def __call__(self, chunk: Chunk) -> int:
        """A damaged image gets no answer, so that it is asked about again once it is repaired."""
        table = chunk.table()
        rows = to_rows(table)
        images = list(stored_images(self._memo.storage, rows))
        samples = (Prepared(own, row.layout) for own, row in zip(images, rows, strict=True) if own)
        with autocast(self._device, self._dtype):
            answers = list(map(vars, self._predictor.answer(self._question, samples)))
        self._memo.add(
            table.filter(list(map(bool, images))), pa.array(answers, self._memo.value_type)
        )
        return len(rows)
