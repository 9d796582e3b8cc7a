"""What the training loop and the tasks ask of a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from cluster.errors import Failure
from stages.models.pretrained import PretrainedTower
from stages.models.tokenizer import Tokenizer


class Regions(NamedTuple):
    """Of one page, in reading order."""

    values: NDArray[Any]
    """A row for each: its box, then features of its text."""
    targets: Sequence[int] = ()
    page_target: int = -1


class Samples(NamedTuple):
    """A micro-batch, as the loader gives it."""

    pixels: Tensor
    """uint8, batch x height x width x RGBX, or a frozen tower's features in their place."""
    captions: Sequence[str]
    valid: Tensor
    """False where a sample could not be read. It keeps its place and adds nothing to a loss."""
    groups: Sequence[int]
    """The sizes of the fixed groups in it, over which batch statistics are taken."""
    seeds: Tensor
    """One for each sample and step, for `noise.py`."""
    regions: Sequence[Regions] = ()

    @property
    def images(self) -> Tensor:
        """A view without the fourth channel, which is only there to make copies fast."""
        return self.pixels[..., :3]


class Loss(NamedTuple):
    """This worker's share of a mean. The loop divides by the count over all workers."""

    total: Tensor
    terms: Tensor


Encoded = dict[str, Tensor]
Gather = Callable[[Tensor], Tensor]
"""From a row for each of this worker's samples to the whole batch's rows, with gradients."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """An architecture. In a method's sizes, the first two are bounds that the data may lower."""

    image_size: int
    vocabulary: int
    context: int
    size: str = ""
    """The size that it was made from, whose recipe trains it."""
    freeze_tower: bool = True
    """Whether a borrowed tower was frozen in its last training."""
    untrained: Sequence[str] = ()
    """The objectives that it never had, and whose answers would be noise."""
    stored_with: Mapping[str, Any] = field(default_factory=dict)
    """How its training images or pages were made from files. New ones are made the same way."""


@dataclass(frozen=True)
class Recipe:
    """How a size is trained unless the user says otherwise."""

    batch_size: int
    micro_batch_size: int
    """On an 80 GB GPU."""
    lr: Mapping[str, float]
    """By optimiser."""
    weight_decay: float = 0.1
    optimizer: str = "muon"


class Size(NamedTuple):
    config: Config
    recipe: Recipe


class Model(nn.Module):
    """What can be saved and loaded. It is built from a config and a tokenizer."""

    config_type: ClassVar[type[Config]]

    def __init__(self, config: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer


class Method(Model, ABC):
    """A model with its objective."""

    sizes: ClassVar[Mapping[str, Size]]
    loss_weights: ClassVar[Mapping[str, float]]

    @classmethod
    def with_tower(
        cls, config: Any, tokenizer: Tokenizer, name: str, image_size: int | None
    ) -> Self:
        """A new model around a pretrained image backbone."""
        raise Failure("This method takes no image_tower.")

    @classmethod
    def with_sentence_encoder(cls, config: Any, name: str) -> Self:
        """A new model of pages, around a pretrained text encoder and its tokenizer."""
        raise Failure("This method takes no sentence_encoder.")

    @property
    def recipe(self) -> Recipe:
        return self.sizes[self.config.size or next(iter(self.sizes))].recipe

    def resized(self, image_size: int) -> Self:
        """The same model for images of another size. Square tables of positions are stretched."""
        model = type(self)(replace(self.config, image_size=image_size), self.tokenizer)
        weights = self.state_dict()
        for name, wanted in model.state_dict().items():
            if weights[name].shape != wanted.shape:
                grid = weights[name].T.unflatten(1, (math.isqrt(len(weights[name])), -1))
                stretched = F.interpolate(grid[None], math.isqrt(len(wanted)), mode="bicubic")
                weights[name] = stretched[0].flatten(1).T
        model.load_state_dict(weights)
        return model

    def pretrained_weights(self) -> list[nn.Parameter]:
        """Those of a borrowed tower, which stay frozen or learn at a rate of their own."""
        return [weight for tower in self._towers() for weight in tower.parameters()]

    def frozen_tower(self) -> PretrainedTower | None:
        """If there is one, `forward` takes its features in place of pixels too."""
        return next((t for t in self._towers() if not next(t.parameters()).requires_grad), None)

    def _towers(self) -> list[PretrainedTower]:
        return [part for part in self.children() if isinstance(part, PretrainedTower)]

    @abstractmethod
    def collator(self) -> Callable[[Samples], Any]:
        """Turns samples into a batch of nested named tuples of tensors, in the loader's process."""

    @abstractmethod
    def forward(self, batch: Any, objectives: Collection[str]) -> Encoded:
        """Encodes a micro-batch. The loop joins several micro-batches along the first axis."""

    @abstractmethod
    def losses(self, encoded: Encoded, gather: Gather) -> dict[str, Loss]:
        """Uses no parameter, so that a batch's gradient can be found one micro-batch at a time."""

    def figures(self, encoded: Encoded, gather: Gather) -> dict[str, Tensor]:
        """What is worth logging beside the losses."""
        return {}

    def set_progress(self, done: float) -> None:
        """Called before each step, with the share of the budget that is spent."""

    def adjust_gradients(self) -> None:
        """Called with the whole batch's gradients in place, before the optimiser's step."""


@runtime_checkable
class Embeds(Protocol):
    """Images and texts as unit vectors in one space."""

    def embed_images(self, images: Tensor) -> Tensor: ...
    def embed_texts(self, texts: Sequence[str]) -> Tensor: ...
    def scale(self) -> Tensor:
        """From cosines to logits."""


@runtime_checkable
class Captions(Protocol):
    def caption(self, images: Tensor) -> list[str]: ...
