"""What training uses where the settings are silent."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from cluster.errors import Failure
from stages.models import METHODS
from stages.models.method import Recipe
from stages.models.precision import compute_dtype
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Schedule
from stages.pretrain.shares import check_batch
from stages.pretrain.stage import Pretrain
from stages.pretrain.team import Team
from stages.shards.dataset import Dataset

DEFAULT_EPOCHS, FEWEST_DEFAULT_STEPS = 10, 300
DEFAULT_TOWER_LR = 2e-5
CONTINUING_LR_SHARE = 0.3
CPU_MICRO_BATCH_SHARE = 0.25
CACHE_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class Choices:
    batch_size: int
    micro_batch_size: int
    optimizer: str
    lr: float
    tower_lr: float
    weight_decay: float
    dtype: torch.dtype
    cache_bytes: int

    @classmethod
    def make(
        cls, settings: Pretrain, recipe: Recipe, sources: Collection[Dataset], team: Team
    ) -> Self:
        batch_size = settings.global_batch_size(recipe.batch_size, sources)
        try:
            check_batch(batch_size, len(sources), team.size)
        except ValueError as error:
            raise Failure(f"Here {error}.") from error
        optimizer = settings.optimizer or recipe.optimizer
        continuing = settings.init and not METHODS[settings.method].needs_init
        usual_lr = recipe.lr[optimizer] * (CONTINUING_LR_SHARE if continuing else 1)
        room = CPU_MICRO_BATCH_SHARE if team.device.type == "cpu" else 1
        decay = settings.weight_decay
        return cls(
            batch_size=batch_size,
            micro_batch_size=settings.micro_batch_size or int(room * recipe.micro_batch_size),
            optimizer=optimizer,
            lr=settings.lr or usual_lr,
            tower_lr=settings.tower_lr or DEFAULT_TOWER_LR,
            weight_decay=recipe.weight_decay if decay is None else decay,
            dtype=compute_dtype(settings.precision, team.device),
            cache_bytes=cache_bytes(team),
        )


def cache_bytes(team: Team) -> int:
    return int(CACHE_MEMORY_SHARE * psutil.virtual_memory().total / team.size)


def schedule_for(settings: Pretrain, lr: float, loader: Loader) -> Schedule:
    if settings.minutes:
        return Schedule(lr, settings.warmup, seconds=60 * settings.minutes)
    rows, per_step = max(zip(loader.rows, loader.counts, strict=True))
    steps = math.ceil((settings.epochs or DEFAULT_EPOCHS) * rows / per_step)
    usual = steps if settings.epochs else max(steps, FEWEST_DEFAULT_STEPS)
    return Schedule(lr, settings.warmup, steps=settings.max_steps or usual)
