"""What the training loop and the tasks ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from stages.models.tokenizer import Tokenizer


class Samples(NamedTuple):
    """A micro-batch, as the loader gives it."""

    images: Tensor
    """uint8, batch x height x width x RGB."""
    captions: Sequence[str]
    valid: Tensor
    """False where a sample could not be read. It keeps its place and adds nothing to a loss."""
    groups: Sequence[int]
    """The sizes of the fixed groups in it, over which batch statistics are taken."""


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


@dataclass(frozen=True)
class Recipe:
    """How a size is trained unless the user says otherwise."""

    batch_size: int
    micro_batch_size: int
    lr: Mapping[str, float]
    """By optimiser."""
    weight_decay: float = 0.1


class Size(NamedTuple):
    config: Config
    recipe: Recipe


class Method(nn.Module, ABC):
    """A model with its objective. It is built from a config and a tokenizer."""

    sizes: ClassVar[Mapping[str, Size]]
    loss_weights: ClassVar[Mapping[str, float]]

    def __init__(self, config: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer

    @abstractmethod
    def collator(self) -> Callable[[Samples], Any]:
        """Turns samples into a batch of nested named tuples of tensors, in the loader's process."""

    @abstractmethod
    def forward(self, batch: Any, objectives: Collection[str]) -> Encoded:
        """Encodes a micro-batch. The loop joins several micro-batches along the first axis."""

    @abstractmethod
    def losses(self, encoded: Encoded, gather: Gather) -> dict[str, Loss]:
        """Uses no parameter, so that a batch's gradient can be found one micro-batch at a time."""

    def adjust_gradients(self) -> None:
        """Called with the whole batch's gradients in place, before the optimiser's step."""


@runtime_checkable
class Embeds(Protocol):
    """Images and texts as unit vectors in one space."""

    def embed_images(self, images: Tensor) -> Tensor: ...
    def embed_texts(self, texts: Sequence[str]) -> Tensor: ...


@runtime_checkable
class Captions(Protocol):
    def caption(self, images: Tensor) -> list[str]: ...
