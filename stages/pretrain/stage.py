"""The `pretrain` stage."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from cluster.listing import File
from cluster.worker import Deferred
from stages.errors import SettingsError, suggest
from stages.model_source import ModelName, model_source_files, place_of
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
    """Trains a model on one or more datasets, from scratch or from pretrained weights."""

    produces: ClassVar[Kind] = "model"
    takes: ClassVar[Mapping[str, Kind]] = {"init": "model"}
    incidental = frozenset(
        {"workers", "micro_batch_size", "sharding", "activation_checkpointing", "compile"}
        | {"checkpoint_every", "checkpoint_minutes", "disk_cache_gb"}
    )
    alternatives = frozenset({"max_steps", "epochs", "minutes"})

    method: str
    """`coca`; `clip` to fine-tune a Hugging Face CLIP or SigLIP model named in `init`; or `udoc`
    for the pages of an `ocr` step."""
    from_: Shares = Field(alias="from")
    """A step, a list of steps with equal shares of every batch, or each step with its share."""
    size: str | None = None
    """One of the method's sizes. By default its smallest."""
    init: ModelName | None = None
    """Start from this model, with its architecture and tokenizer: a step, an exported folder
    written with a slash, `models:/NAME@ALIAS` or `hf:ORG/NAME`."""
    image_tower: str | None = None
    """A pretrained backbone, as `hf:ORG/NAME` or `timm:NAME`, in place of the size's own tower."""
    freeze_tower: bool | None = None
    """Keep that backbone as it is. By default it is frozen, or with `init`, as it last was."""
    tower_lr: float | None = Field(None, gt=0)
    """Its peak learning rate, by default 2e-5. Setting this unfreezes it."""
    sentence_encoder: str | None = Field(None, pattern=r"^hf:.")
    """For `udoc`: a frozen text model. By default `hf:sentence-transformers/all-MiniLM-L6-v2`."""
    validation: Reference | None = None
    """A dataset whose loss is measured after each tenth of the budget."""
    keep: Literal["best", "last"] = "best"
    """With `validation`: which weights become the step's model."""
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
    optimizer: Literal["muon", "adamw"] | None = None
    """Muon trains the hidden matrices, and AdamW the rest. By default the size's own."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. By default the size's own, or 0.3 of it with `init`."""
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
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"
    """`fsdp` spreads weights and optimiser state over the workers, as `auto` does from 600M."""
    activation_checkpointing: bool | None = None
    """Recompute each block in the backward pass, to save memory. By default from 600M weights."""
    compile: bool | None = None
    """Use `torch.compile`. By default on a GPU, from 50M weights and 2,000 steps or 5 minutes."""
    gpu_decode: bool = False
    """Decode JPEGs on the GPU, for machines with very few cores."""
    disk_cache_gb: float | None = Field(None, ge=0)
    """Each machine's room for copies of remote tars. By default half its free temporary space."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Write a checkpoint after this many steps, as well as by the clock."""
    checkpoint_minutes: float | None = Field(None, gt=0)
    """By default as often as 2% of the time allows, and at most every ten seconds."""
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
        if self.image_tower and not self.image_tower.startswith(("hf:", "timm:")):
            raise ValueError(f"write image_tower as hf:{self.image_tower} or timm:NAME")
        if self.freeze_tower and self.tower_lr:
            raise ValueError("a frozen tower has no tower_lr; leave one of them out")
        if self.init and (self.size or self.image_tower or self.sentence_encoder):
            raise ValueError(
                "init decides the architecture; leave out size and any tower or encoder"
            )
        for_images = ("image_tower", "flip", "gpu_decode")
        for name in for_images if METHODS[self.method].reads_pages else ("sentence_encoder",):
            if getattr(self, name):
                raise ValueError(f"{self.method} has no use for {name}; leave it out")
        if METHODS[self.method].needs_init and not self.init:
            raise ValueError(f"{self.method} starts from a pretrained model; name one with init")
        if self.init and self.init.startswith("hf:") and not METHODS[self.method].needs_init:
            raise ValueError("a Hugging Face model goes in image_tower, or needs method: clip")
        if self.batch_size:
            check_batch(self.batch_size, len(self.from_), self.workers or 1)
        return self

    def source_files(self) -> dict[str, list[File]]:
        return model_source_files("init", self.init)

    def check_input(self, setting: str, reference: Reference, earlier: Stage) -> None:
        super().check_input(setting, reference, earlier)
        if METHODS[self.method].reads_pages and earlier.gives_pages is False:
            raise SettingsError(f"{reference.step} has no pages; name an ocr step.", setting)

    def workers_side_by_side(self) -> int | None:
        return None if self.minutes else self.workers or 1  # Sharing would change what it learns.

    def run(self, context: Context) -> Output:
        names = [*self.from_, *filter(None, [self.validation])]
        datasets = {name: context.dataset(name) for name in names}
        workers = self.workers or 1
        if not self.workers and (gpus := context.cluster.own_resources().gpus) > 1:
            from stages.models.files import method_class

            sizes = method_class(self.method).sizes
            usual = sizes[self.size or next(iter(sizes))].recipe.batch_size
            batch_size = self.global_batch_size(usual, map(datasets.__getitem__, self.from_))
            workers = min(gpus, len(group_sizes(batch_size)))
        init = place_of(self.init, context) if self.init else None
        work = Deferred(
            "stages.pretrain.job:train", self, datasets, init, context.storage, context.folder
        )
        return context.cluster.run_group(work, workers, context.log, context.storage)

    def global_batch_size(self, usual: int, sources: "Iterable[Dataset]") -> int:
        samples = sum(map(len, sources))
        return self.batch_size or min(usual, max(samples // 4, min(samples, 32), 2))
