"""What each training worker does: put the parts together, resume, train and save."""

import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

import psutil
import torch

from cluster.errors import Failure
from cluster.storage import Storage, is_local, unique_name
from cluster.worker import Worker
from stages.events import Artifact, Log, Metrics, Note
from stages.figures import curves
from stages.hashing import digest
from stages.model_source import ModelPlace
from stages.models import METHODS
from stages.models.files import model_files
from stages.models.method import Method
from stages.models.precision import compute_dtype
from stages.output import Output
from stages.pretrain.building import captions_of, first_model
from stages.pretrain.checkpoints import Checkpoints
from stages.pretrain.features import FrozenFeatures
from stages.pretrain.feeding import feed
from stages.pretrain.layout import lay_out
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Loop, Position, Schedule
from stages.pretrain.optimizers import build_optimizers
from stages.pretrain.review import Review
from stages.pretrain.shares import check_batch
from stages.pretrain.stage import Pretrain
from stages.pretrain.team import Team, join_team
from stages.pretrain.trainer import Trainer
from stages.settings import Reference
from stages.shards.dataset import Dataset
from stages.shards.disk_cache import DiskCache

DEFAULT_EPOCHS, FEWEST_DEFAULT_STEPS = 10, 300
CACHE_MEMORY_SHARE = 0.25
CACHE_DISK_SHARE = 0.5
CONTINUING_LR_SHARE = 0.3
CPU_MICRO_BATCH_SHARE = 0.25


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
        if not any(islice(captions_of(dataset), 1000)):
            raise Failure(f"{name} has no captioned sample.")
    # By content, so that renaming or reordering steps changes nothing.
    names = sorted(
        settings.from_, key=lambda name: (datasets[name].subset.digest, settings.from_[name])
    )
    sources = {name: datasets[name] for name in names}
    log: Log = worker.send if worker.rank == 0 else lambda event: None
    with join_team(worker) as team, ExitStack() as cleanup:
        model = first_model(settings, init, list(sources.values()), storage, folder)
        validation = datasets[settings.validation] if settings.validation else None
        job = _Job(settings, model, sources, validation, team, log, storage, folder)
        return job.run(worker.cpus, cleanup)


@dataclass
class _Job:
    settings: Pretrain
    model: Method
    sources: Mapping[Reference, Dataset]
    validation: Dataset | None
    team: Team
    log: Log
    storage: Storage
    folder: str

    def __post_init__(self) -> None:
        settings, self.recipe = self.settings, self.model.recipe
        self.dtype = compute_dtype(settings.precision, self.team.device)
        self.batch_size = settings.global_batch_size(self.recipe.batch_size, self.sources.values())
        try:
            check_batch(self.batch_size, len(self.sources), self.team.size)
        except ValueError as error:
            raise Failure(f"Here {error}.") from error
        share = CPU_MICRO_BATCH_SHARE if self.team.device.type == "cpu" else 1
        self.micro_batch_size = settings.micro_batch_size or int(
            share * self.recipe.micro_batch_size
        )
        self.optimizer = settings.optimizer or self.recipe.optimizer
        continuing = settings.init and not METHODS[settings.method].needs_init
        self.lr = settings.lr or self.recipe.lr[self.optimizer] * (
            CONTINUING_LR_SHARE if continuing else 1
        )
        self.memory = int(CACHE_MEMORY_SHARE * psutil.virtual_memory().total / self.team.size)

    def run(self, cpus: int, cleanup: ExitStack) -> Output | None:
        settings, team = self.settings, self.team
        features, validation_features = self._frozen_features()
        loader = self._loader(features, cleanup)
        schedule = Schedule(
            self.lr,
            settings.warmup,
            self._steps(loader),
            settings.minutes and 60 * settings.minutes,
        )
        trainer = self._trainer(loader, schedule)
        checkpoints = Checkpoints(self.storage, f"{self.folder}/checkpoints")
        position = checkpoints.resume(trainer)
        self._announce(position)
        shown = self.validation or next(iter(self.sources.values()))
        review = Review(
            trainer,
            checkpoints,
            self.log,
            self.validation,
            shown,
            self.batch_size,
            self.micro_batch_size,
            validation_features,
        )
        loop = Loop(
            trainer,
            schedule,
            self.batch_size,
            self.log,
            partial(checkpoints.save, trainer),
            review,
            settings.checkpoint_every,
            settings.checkpoint_minutes and 60 * settings.checkpoint_minutes,
        )
        on_gpu = settings.gpu_decode and features is None
        loop.run(
            feed(loader, self.model.collator(), position.step, team.device, cpus, on_gpu), position
        )
        best = position.best_step if settings.keep == "best" else 0
        weights = checkpoints.best(best) if best not in (0, position.step) else trainer.weights()
        return self._publish(weights, loader, position) if team.rank == 0 else None

    def _frozen_features(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """For training and for validation, if there is a frozen tower and they fit in memory."""
        if not (tower := self.model.frozen_tower()):
            return None, None
        size, device = self.model.config.image_size, self.team.device
        features = FrozenFeatures(tower.to(device), size, self.settings.flip, self.dtype)
        datasets, held_out = (
            list(self.sources.values()),
            [self.validation] if self.validation else [],
        )
        if not self.team.agree(features.size_for(datasets + held_out) <= self.memory)[0]:
            return None, None
        plain = FrozenFeatures(tower, size, False, self.dtype)
        where = (self.storage, self.team, self.log)
        return features.of(datasets, *where), plain.of(held_out, *where) if held_out else None

    def _loader(self, features: torch.Tensor | None, cleanup: ExitStack) -> Loader:
        settings, disk_cache = self.settings, None
        if not is_local(self.storage.root) and features is None:
            scratch = tempfile.gettempdir()
            usual = CACHE_DISK_SHARE * shutil.disk_usage(scratch).free
            limit = usual if settings.disk_cache_gb is None else settings.disk_cache_gb * 1e9
            name = f"shardmill-{os.getuid()}-{digest(self.storage.url(self.folder))}"
            disk_cache = cleanup.enter_context(closing(DiskCache(f"{scratch}/{name}", int(limit))))
        return Loader(
            [(dataset, settings.from_[name]) for name, dataset in self.sources.items()],
            batch_size=self.batch_size,
            image_size=self.model.config.image_size,
            seed=settings.seed,
            crop=not self.model.frozen_tower(),  # The same view, whether or not features are kept.
            flip=settings.flip,
            rank=self.team.rank,
            workers=self.team.size,
            micro_batch_size=self.micro_batch_size,
            cache_bytes=self.memory,
            disk_cache=disk_cache,
            features=features,
        )

    def _steps(self, loader: Loader) -> int | None:
        settings = self.settings
        if settings.max_steps or settings.minutes:
            return settings.max_steps
        rows, per_step = max(zip(loader.rows, loader.counts, strict=True))
        steps = math.ceil((settings.epochs or DEFAULT_EPOCHS) * rows / per_step)
        return steps if settings.epochs else max(steps, FEWEST_DEFAULT_STEPS)

    def _trainer(self, loader: Loader, schedule: Schedule) -> Trainer:
        settings, team = self.settings, self.team
        choices = settings.sharding, settings.activation_checkpointing, settings.compile
        lay_out(self.model, team, schedule, *choices)
        decay = self.recipe.weight_decay if settings.weight_decay is None else settings.weight_decay
        optimizers = build_optimizers(
            self.model, self.optimizer, decay, self.dtype, settings.tower_lr / self.lr
        )
        gather = partial(team.gather, places=loader.places, batch_size=self.batch_size)
        weights = {**self.model.loss_weights, **settings.loss_weights}
        return Trainer(self.model, optimizers, weights, team, gather, self.dtype)

    @property
    def _parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def _announce(self, position: Position) -> None:
        team, precision = self.team, str(self.dtype).removeprefix("torch.")
        model = f"{self._parameters / 1e6:,.1f}M parameters, {self.model.config.image_size} px"
        place = f"{precision} on {team.size} x {team.device.type}"
        self.log(Note(f"{model}, batches of {self.batch_size:,}, {place}"))
        if position.step:
            self.log(Note(f"resuming from step {position.step:,}"))
        for point in position.history:  # A new run gets the whole curve.
            values = {name: point[name] for name in point.keys() - {"step"}}
            self.log(Metrics(values, int(point["step"])))

    def _publish(
        self, weights: Mapping[str, torch.Tensor], loader: Loader, position: Position
    ) -> Output:
        attempt = f"{self.folder}/{unique_name()}"
        saved = model_files(self.settings.method, self.model, weights)
        files = [self.storage.write(f"{attempt}/{name}", data) for name, data in saved.items()]
        self.log(Artifact("curves.png", curves(position.history)))
        self.log(Artifact("config.json", saved["config.json"]))
        seen = position.step * self.batch_size
        passes = zip(self.sources, loader.counts, loader.rows, strict=True)
        metrics = {
            **{name: value for name, value in position.history[-1].items() if "loss" in name},
            **(
                {"best_step": position.best_step, "best_val_loss": position.best_loss}
                if position.best_step
                else {}
            ),
            "steps": position.step,
            "samples_seen": seen,
            "training_seconds": position.seconds,
            "mean_samples_per_second": seen / position.seconds,
            "parameters": self._parameters,
            **{f"epochs/{name}": position.step * count / rows for name, count, rows in passes},
        }
        return Output(digest=digest([file.sha256 for file in files]), metrics=metrics, files=files)
