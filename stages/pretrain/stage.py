"""The `pretrain` stage."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from cluster.worker import Deferred
from stages.errors import suggest
from stages.models import METHODS
from stages.output import Output
from stages.pretrain.shares import check_batch, group_sizes
from stages.settings import Reference, as_list
from stages.stage import Context, Kind, Stage

if TYPE_CHECKING:
    from stages.shards.dataset import Dataset


def _equal_shares(value: object) -> object:
    names = as_list(value)
    return dict.fromkeys(map(str, names), 1) if isinstance(names, list) else names


Shares = Annotated[
    dict[Reference, Annotated[float, Field(gt=0)]],
    BeforeValidator(_equal_shares),
    Field(min_length=1),
]


class Pretrain(Stage):
    """Trains a model from scratch on one or more datasets."""

    produces: ClassVar[Kind] = "model"
    incidental = frozenset({"workers", "micro_batch_size", "checkpoint_every"})
    alternatives = frozenset({"max_steps", "epochs", "minutes"})

    method: str
    """`coca`."""
    from_: Shares = Field(alias="from")
    """A step, a list of steps with equal shares of every batch, or each step with its share."""
    size: str = "tiny"
    """One of the method's sizes."""
    max_steps: int | None = Field(None, ge=1)
    """A budget in optimiser steps."""
    epochs: float | None = Field(None, gt=0)
    """A budget in passes over the largest source. With no budget: 10, and at least 300 steps."""
    minutes: float | None = Field(None, gt=0)
    """A budget in training time."""
    batch_size: int | None = Field(None, ge=2)
    """Over all workers. By default the size's own, or less for a small dataset."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most samples that a worker encodes at once. Lower it if memory runs out."""
    workers: int | None = Field(None, ge=1)
    """Training processes. By default one for each GPU, or one that uses all the cores."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon trains the hidden matrices and leaves the rest to AdamW."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. By default the size's own for the optimiser."""
    warmup: float = Field(0.05, ge=0)
    """A share of the budget if below 1, and otherwise a number of steps."""
    weight_decay: float | None = Field(None, ge=0)
    """By default the size's own."""
    loss_weights: dict[str, Annotated[float, Field(ge=0)]] = Field({})
    """Overrides the method's weights. A loss with the weight 0 is not computed."""
    image_size: int | None = Field(None, ge=32, le=2048)
    """By default the size's own, or less if the stored images are smaller."""
    flip: bool = False
    """Mirror half of the images. It helps on photos and harms on writing."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it. Weights and losses are always fp32."""
    checkpoint_every: int | None = Field(None, ge=1)
    """In steps. Checkpoints are also written by the clock, as often as 2% of the time allows."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the first weights, the order of the samples and their augmentation."""

    @field_validator("method")
    @classmethod
    def _is_a_method(cls, method: str) -> str:
        if method not in METHODS:
            raise ValueError(f"there is no method {method}. {suggest(method, METHODS)}")
        return method

    @field_validator("size")
    @classmethod
    def _is_a_size(cls, size: str, info: ValidationInfo) -> str:
        if (entry := METHODS.get(info.data.get("method", ""))) and size not in entry.sizes:
            raise ValueError(f"there is no size {size}. {suggest(size, entry.sizes)}")
        return size

    @field_validator("loss_weights")
    @classmethod
    def _are_losses(cls, weights: dict[str, float], info: ValidationInfo) -> dict[str, float]:
        if entry := METHODS.get(info.data.get("method", "")):
            for name in weights.keys() - set(entry.losses):
                raise ValueError(f"there is no loss {name}. {suggest(name, entry.losses)}")
            if not any(weights.get(name, 1) for name in entry.losses):
                raise ValueError("every weight is 0; leave a loss to train on")
        return weights

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        budgets = [name for name in sorted(self.alternatives) if getattr(self, name) is not None]
        if len(budgets) > 1:
            raise ValueError(f"{' and '.join(budgets)} are each a budget; keep one")
        if self.batch_size:
            check_batch(self.batch_size, len(self.from_), self.workers or 1)
        return self

    def run(self, context: Context) -> Output:
        sources = {step: context.dataset(step) for step in self.from_}
        workers = self.workers or 1
        if not self.workers and (gpus := context.cluster.resources().gpus) > 1:
            workers = min(gpus, len(group_sizes(self.global_batch_size(sources.values()))))
        work = Deferred("stages.pretrain.job:train", self, sources, context.storage, context.folder)
        return context.cluster.run_group(work, workers, context.log, context.storage)

    def global_batch_size(self, sources: "Iterable[Dataset]") -> int:
        from stages.models.files import method_class

        usual = method_class(self.method).sizes[self.size].recipe.batch_size
        samples = sum(map(len, sources))
        return self.batch_size or min(usual, max(samples // 4, min(samples, 32), 2))
