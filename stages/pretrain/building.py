"""The model that training starts from, with its defaults fitted to the data."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch

from cluster.errors import Failure
from cluster.storage import Storage
from stages.model_source import ModelPlace, load_from
from stages.models import METHODS
from stages.models.files import method_class
from stages.models.method import Method
from stages.models.tokenizer import Tokenizer
from stages.pretrain.stage import Pretrain
from stages.shards.dataset import Dataset

VOCABULARY_CAPTIONS = 500_000
SENTENCE_ENCODER = "hf:sentence-transformers/all-MiniLM-L6-v2"


def captions_of(dataset: Dataset) -> Iterator[str]:
    """In key order, which is as good as random."""
    for part in dataset.parts(["text", "captions"]):
        texts, lists = part["text"].to_pylist(), part["captions"].to_pylist()
        for text, captions in zip(texts, lists, strict=True):
            yield from captions or [text]


def first_model(
    settings: Pretrain,
    init: ModelPlace | None,
    datasets: Sequence[Dataset],
    storage: Storage,
    folder: str,
) -> Method:
    torch.manual_seed(settings.seed)
    model = _continued(settings, init) if init else _fresh(settings, datasets, storage, folder)
    skipped = [name for name, weight in sorted(settings.loss_weights.items()) if not weight]
    untrained = [name for name in skipped if not init or name in model.config.untrained]
    stored_with = max(datasets, key=len).output.stored_with
    model.config = replace(model.config, untrained=untrained, stored_with=stored_with)
    if settings.freeze_tower is not None or settings.tower_lr:
        if not model.pretrained_weights():
            raise Failure(
                "freeze_tower and tower_lr are for an image_tower, and this model has none."
            )
        model.config = replace(model.config, freeze_tower=bool(settings.freeze_tower))
    for weight in model.pretrained_weights():
        weight.requires_grad_(not model.config.freeze_tower)
    return model


def _continued(settings: Pretrain, init: ModelPlace) -> Method:
    model = load_from(init)
    if not isinstance(model, method_class(settings.method)):
        raise Failure(f"init names a model of another method than {settings.method}.")
    if settings.image_size in (None, model.config.image_size):
        return model
    return model.resized(settings.image_size or 0)


def _fresh(
    settings: Pretrain, datasets: Sequence[Dataset], storage: Storage, folder: str
) -> Method:
    method = method_class(settings.method)
    name = settings.size or next(iter(method.sizes))
    config = replace(method.sizes[name].config, size=name)
    if METHODS[settings.method].reads_pages:
        config = replace(config, image_size=settings.image_size or config.image_size)
        return method.with_sentence_encoder(config, settings.sentence_encoder or SENTENCE_ENCODER)
    each = VOCABULARY_CAPTIONS // len(datasets)
    corpus = (text for dataset in datasets for text in islice(captions_of(dataset), each))
    trained = Tokenizer.train(corpus, config.vocabulary).description.encode()
    # All workers and attempts use whichever was stored first.
    tokenizer = Tokenizer(storage.create(f"{folder}/vocabulary.json", trained).decode())
    config = replace(config, vocabulary=tokenizer.size)
    if settings.image_tower:
        return method.with_tower(config, tokenizer, settings.image_tower, settings.image_size)
    stored_side = max(map(_usual_side, datasets))
    image_size = settings.image_size or min(config.image_size, max(32, stored_side // 32 * 32))
    return method(replace(config, image_size=image_size), tokenizer)


def _usual_side(dataset: Dataset) -> int:
    part = next(dataset.parts(["width", "height"]))
    return int(statistics.median(map(min, part["width"].to_pylist(), part["height"].to_pylist())))
