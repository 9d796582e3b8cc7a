"""What each training worker does: put the parts together, resume, train and save."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

from cluster.errors import Failure
from cluster.storage import Storage, is_local, unique_name
from cluster.worker import Worker
from stages.events import Artifact, Log
from stages.figures import curves
from stages.hashing import digest
from stages.model_source import ModelPlace
from stages.models import METHODS
from stages.models.files import model_files
from stages.models.method import Method
from stages.output import Output
from stages.pretrain.building import captions_of, first_model
from stages.pretrain.checkpoints import Checkpoints
from stages.pretrain.choices import Choices, schedule_for
from stages.pretrain.features import FrozenFeatures
from stages.pretrain.feeding import feed
from stages.pretrain.layout import lay_out
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Loop, Position, Schedule
from stages.pretrain.optimizers import build_optimizers
from stages.pretrain.reporting import announce, final_metrics
from stages.pretrain.review import Review
from stages.pretrain.stage import Pretrain
from stages.pretrain.team import Team, join_team
from stages.pretrain.trainer import Trainer
from stages.settings import Reference
from stages.shards.dataset import Dataset, require_samples
from stages.shards.disk_cache import DiskCache

CACHE_DISK_SHARE = 0.5


def train(
    worker: Worker,
    settings: Pretrain,
    datasets: Mapping[Reference, Dataset],
    init: ModelPlace | None,
    storage: Storage,
    folder: str,
) -> Output | None:
    """Returns the model's files on rank 0."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would compete with torch's.
    for name, dataset in datasets.items():
        require_samples(name, dataset)
        if not any(islice(captions_of(dataset), 1000)):
            lacked = "text" if METHODS[settings.method].reads_pages else "captioned sample"
            raise Failure(f"{name} has no {lacked}.")
    # By content, so that renaming or reordering steps changes nothing.
    names = sorted(
        settings.from_, key=lambda name: (datasets[name].subset.digest, settings.from_[name])
    )
    sources = {name: datasets[name] for name in names}
    log: Log = worker.send if worker.rank == 0 else lambda event: None
    with join_team(worker) as team, ExitStack() as cleanup:
        model = first_model(settings, init, list(sources.values()), storage, folder)
        validation = datasets[settings.validation] if settings.validation else None
        choices = Choices.make(settings, model.recipe, sources.values(), team)
        job = _Job(settings, choices, model, sources, validation, team, log, storage, folder)
        return job.run(worker.cpus, cleanup)


@dataclass(frozen=True)
class _Job:
    settings: Pretrain
    choices: Choices
    model: Method
    sources: Mapping[Reference, Dataset]
    validation: Dataset | None
    team: Team
    log: Log
    storage: Storage
    folder: str

    def run(self, cpus: int, cleanup: ExitStack) -> Output | None:
        settings, choices, team = self.settings, self.choices, self.team
        training = list(self.sources.values())
        loader = self._loader(self._loader_kind(training, settings.flip), cleanup)
        review = Review(
            log=self.log,
            validation=self.validation,
            loader_kind=self._loader_kind([self.validation], False) if self.validation else Loader,
            shown=self.validation or training[0],
            choices=choices,
            checkpoints=(checkpoints := Checkpoints(self.storage, f"{self.folder}/checkpoints")),
        )
        schedule = schedule_for(settings, choices.lr, loader)
        trainer = self._trainer(loader, schedule)
        position = checkpoints.resume(trainer)
        announce(self.log, trainer, loader, choices.dtype, position)
        loop = Loop(
            trainer,
            schedule,
            choices.batch_size,
            self.log,
            save=partial(checkpoints.save, trainer),
            review=partial(review, trainer),
            checkpoint_steps=settings.checkpoint_every,
            checkpoint_seconds=settings.checkpoint_minutes and 60 * settings.checkpoint_minutes,
        )
        collate, on_gpu = self.model.collator(), settings.gpu_decode and loader.features is None
        loop.run(feed(loader, collate, position.step, team.device, cpus, on_gpu), position)
        best = position.best_step if settings.keep == "best" else 0
        weights = checkpoints.best(best) if best not in (0, position.step) else trainer.weights()
        return self._publish(weights, loader, position) if team.rank == 0 else None

    def _loader_kind(self, datasets: list[Dataset], flip: bool) -> Callable[..., Loader]:
        """With what a frozen part of the model makes of these datasets, which is computed once."""
        if not METHODS[self.settings.method].reads_pages:
            return partial(Loader, features=self._features(datasets, flip))
        from stages.pretrain.pages import PageLoader, RegionTable

        encoder: Any = self.model.sentences
        tables = [RegionTable(dataset, encoder, self.team, self.log) for dataset in datasets]
        return partial(PageLoader, tables=tables)

    def _features(self, datasets: list[Dataset], flip: bool) -> torch.Tensor | None:
        """None unless there is a frozen tower, and they fit in memory."""
        if not (tower := self.model.frozen_tower()):
            return None
        size, dtype = self.model.config.image_size, self.choices.dtype
        features = FrozenFeatures(tower.to(self.team.device), size, flip, dtype)
        (fits,) = self.team.agree(features.size_for(datasets) <= self.choices.cache_bytes)
        return features.of(datasets, self.storage, self.team, self.log) if fits else None

    def _loader(self, kind: Callable[..., Loader], cleanup: ExitStack) -> Loader:
        settings = self.settings
        loader = kind(
            [(dataset, settings.from_[name]) for name, dataset in self.sources.items()],
            batch_size=self.choices.batch_size,
            image_size=self.model.config.image_size,
            seed=settings.seed,
            crop=not self.model.frozen_tower(),  # The same view, whether or not features are kept.
            flip=settings.flip,
            rank=self.team.rank,
            workers=self.team.size,
            micro_batch_size=self.choices.micro_batch_size,
            cache_bytes=self.choices.cache_bytes,
        )
        if not is_local(self.storage.root) and loader.features is None:
            scratch = tempfile.gettempdir()
            usual = CACHE_DISK_SHARE * shutil.disk_usage(scratch).free
            limit = usual if settings.disk_cache_gb is None else settings.disk_cache_gb * 1e9
            name = f"shardmill-{os.getuid()}-{digest(self.storage.url(self.folder))}"
            cache = DiskCache(f"{scratch}/{name}", int(limit))
            loader.disk_cache = cleanup.enter_context(closing(cache))
        return loader

    def _trainer(self, loader: Loader, schedule: Schedule) -> Trainer:
        settings, choices, model, team = self.settings, self.choices, self.model, self.team
        recompute = settings.activation_checkpointing
        lay_out(model, team, schedule, settings.sharding, recompute, settings.compile)
        optimizers = build_optimizers(
            model,
            choices.optimizer,
            choices.weight_decay,
            choices.dtype,
            choices.tower_lr / choices.lr,
        )
        gather = partial(team.gather, places=loader.places, batch_size=choices.batch_size)
        weights = {**model.loss_weights, **settings.loss_weights}
        return Trainer(model, optimizers, weights, team, gather, choices.dtype)

    def _publish(
        self, weights: Mapping[str, torch.Tensor], loader: Loader, position: Position
    ) -> Output:
        attempt = f"{self.folder}/{unique_name()}"
        saved = model_files(self.settings.method, self.model, weights)
        files = [self.storage.write(f"{attempt}/{name}", data) for name, data in saved.items()]
        self.log(Artifact("curves.png", curves(position.history)))
        self.log(Artifact("config.json", saved["config.json"]))
        metrics = final_metrics(self.model, loader, self.sources, position)
        return Output(digest=digest([file.sha256 for file in files]), metrics=metrics, files=files)
