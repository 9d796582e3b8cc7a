"""What each training worker does: fit the defaults to the data, resume, train and save."""

import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import psutil
import torch

from cluster.errors import Failure
from cluster.storage import Storage, unique_name
from cluster.worker import Worker
from stages.events import Artifact, Log, Metrics, Note
from stages.figures import curves
from stages.hashing import digest
from stages.models.files import method_class, model_files
from stages.models.method import Method
from stages.models.precision import compute_dtype
from stages.models.tokenizer import Tokenizer
from stages.output import Output
from stages.pretrain.checkpoints import Checkpoints
from stages.pretrain.feeding import feed
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Loop, Position, Schedule
from stages.pretrain.optimizers import build_optimizers
from stages.pretrain.shares import check_batch
from stages.pretrain.stage import Pretrain
from stages.pretrain.team import join_team
from stages.pretrain.trainer import Trainer
from stages.settings import Reference
from stages.shards.dataset import Dataset

VOCABULARY_CAPTIONS = 500_000
DEFAULT_EPOCHS, FEWEST_DEFAULT_STEPS = 10, 300
CACHE_MEMORY_SHARE = 0.25


def train(
    worker: Worker,
    settings: Pretrain,
    sources: Mapping[Reference, Dataset],
    storage: Storage,
    folder: str,
) -> Output | None:
    """Returns the model's files on rank 0."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would compete with torch's.
    log: Log = worker.send if worker.rank == 0 else lambda event: None
    for name, dataset in sources.items():
        if not any(islice(_captions(dataset), 1000)):
            raise Failure(f"{name} has no captioned sample to train on.")
    # By content, so that renaming or reordering steps changes nothing.
    names = sorted(sources, key=lambda name: (sources[name].subset.digest, settings.from_[name]))
    datasets = [sources[name] for name in names]
    method = method_class(settings.method)
    recipe = method.sizes[settings.size].recipe
    batch_size = settings.global_batch_size(datasets)
    try:
        check_batch(batch_size, len(sources), worker.count)
    except ValueError as error:
        raise Failure(f"Here {error}.") from error

    with join_team(worker) as team:
        model = _new_model(settings, datasets, storage, folder).to(team.device)
        loader = Loader(
            [(sources[name], settings.from_[name]) for name in names],
            batch_size=batch_size,
            image_size=model.config.image_size,
            seed=settings.seed,
            flip=settings.flip,
            rank=team.rank,
            workers=team.size,
            micro_batch_size=settings.micro_batch_size or recipe.micro_batch_size,
            cache_bytes=int(CACHE_MEMORY_SHARE * psutil.virtual_memory().available / team.size),
        )
        dtype = compute_dtype(settings.precision, team.device)
        decay = recipe.weight_decay if settings.weight_decay is None else settings.weight_decay
        trainer = Trainer(
            model,
            build_optimizers(model, settings.optimizer, decay, dtype),
            {**method.loss_weights, **settings.loss_weights},
            team,
            partial(team.gather, places=loader.places, batch_size=batch_size),
            dtype,
        )
        schedule = Schedule(
            settings.lr or recipe.lr[settings.optimizer],
            settings.warmup,
            steps=_steps(settings, loader),
            seconds=settings.minutes and 60 * settings.minutes,
        )
        checkpoints = Checkpoints(storage, f"{folder}/checkpoints")
        position = checkpoints.resume(trainer)
        _announce(log, trainer, loader, position, dtype)
        save = partial(checkpoints.save, trainer)
        loop = Loop(trainer, schedule, batch_size, log, save, settings.checkpoint_every)
        loop.run(feed(loader, model.collator(), position.step, team.device, worker.cpus), position)
    if worker.rank != 0:
        return None

    attempt = f"{folder}/{unique_name()}"
    saved = model_files(settings.method, model)
    files = [storage.write(f"{attempt}/{name}", data) for name, data in saved.items()]
    log(Artifact("curves.png", curves(position.history)))
    log(Artifact("config.json", saved["config.json"]))
    metrics = _summary(model, loader, position, names)
    return Output(digest=digest([file.sha256 for file in files]), metrics=metrics, files=files)


def _captions(dataset: Dataset) -> Iterator[str]:
    """In key order, which is as good as random."""
    for part in dataset.parts(["text", "captions"]):
        for text, captions in zip(
            part["text"].to_pylist(), part["captions"].to_pylist(), strict=True
        ):
            yield from captions or [text]


def _new_model(
    settings: Pretrain, datasets: Sequence[Dataset], storage: Storage, folder: str
) -> Method:
    method = method_class(settings.method)
    config = method.sizes[settings.size].config
    each = VOCABULARY_CAPTIONS // len(datasets)
    corpus = (text for dataset in datasets for text in islice(_captions(dataset), each))
    trained = Tokenizer.train(corpus, config.vocabulary).description.encode()
    # All workers and attempts use whichever was stored first.
    tokenizer = Tokenizer(storage.create(f"{folder}/vocabulary.json", trained).decode())
    stored_side = max(map(_usual_side, datasets))
    image_size = settings.image_size or min(config.image_size, max(32, stored_side // 32 * 32))
    torch.manual_seed(settings.seed)
    return method(replace(config, image_size=image_size, vocabulary=tokenizer.size), tokenizer)


def _usual_side(dataset: Dataset) -> int:
    part = next(dataset.parts(["width", "height"]))
    return int(statistics.median(map(min, part["width"].to_pylist(), part["height"].to_pylist())))


def _steps(settings: Pretrain, loader: Loader) -> int | None:
    if settings.max_steps or settings.minutes:
        return settings.max_steps
    rows, per_step = max(zip(loader.rows, loader.counts, strict=True))
    steps = math.ceil((settings.epochs or DEFAULT_EPOCHS) * rows / per_step)
    return steps if settings.epochs else max(steps, FEWEST_DEFAULT_STEPS)


def _parameters(model: Method) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _announce(
    log: Log, trainer: Trainer, loader: Loader, position: Position, dtype: torch.dtype
) -> None:
    team, precision = trainer.team, str(dtype).removeprefix("torch.")
    model = f"{_parameters(trainer.model) / 1e6:,.1f}M parameters, {loader.image_size} px"
    place = f"{precision} on {team.size} x {team.device.type}"
    log(Note(f"{model}, batches of {loader.batch_size:,}, {place}"))
    if position.step:
        log(Note(f"resuming from step {position.step:,}"))
    for point in position.history:  # A new run gets the whole curve.
        log(Metrics({name: point[name] for name in point.keys() - {"step"}}, int(point["step"])))


def _summary(
    model: Method, loader: Loader, position: Position, names: Sequence[str]
) -> dict[str, float]:
    seen = position.step * loader.batch_size
    passes = zip(names, loader.counts, loader.rows, strict=True)
    return {
        **{name: value for name, value in position.history[-1].items() if name.startswith("loss")},
        "steps": position.step,
        "samples_seen": seen,
        "training_seconds": position.seconds,
        "mean_samples_per_second": seen / position.seconds,
        "parameters": _parameters(model),
        **{f"epochs/{name}": position.step * count / rows for name, count, rows in passes},
    }
