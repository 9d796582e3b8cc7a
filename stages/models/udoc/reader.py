"""A document model after fine-tuning: its copies, and the names of their classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import NDArray
from torch import Tensor, nn

from stages.models.method import Model
from stages.models.sentences import SentenceEncoder
from stages.models.tokenizer import Tokenizer
from stages.models.udoc.classifier import Classifier, mean_answer
from stages.models.udoc.method import UdocConfig

PAGE, REGIONS = "page", "regions"


@dataclass(frozen=True, kw_only=True)
class ReaderConfig(UdocConfig):
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a page, for its regions, or for both."""
    copies: int = 1


class Reader(Model):
    config_type = ReaderConfig

    def __init__(self, config: ReaderConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.sentences = SentenceEncoder(config.sentence_encoder, tokenizer)
        self.copies = nn.ModuleDict(
            {
                level: nn.ModuleList(
                    Classifier(config, tokenizer, self.sentences.width, len(names))
                    for _ in range(config.copies)
                )
                for level, names in config.classes.items()
            }
        )

    @classmethod
    def of(
        cls,
        model: Model,
        tuned: Mapping[str, tuple[Sequence[str], Sequence[Classifier]]],
        stored_with: Mapping[str, Any],
    ) -> Self:
        classes = {level: names for level, (names, _) in tuned.items()}
        count = len(next(iter(tuned.values()))[1])
        own = {"classes": classes, "copies": count, "stored_with": stored_with}
        reader = cls(ReaderConfig(**vars(model.config) | own), model.tokenizer)
        reader.sentences.load_state_dict(model.get_submodule("sentences").state_dict())
        reader.copies.update({level: nn.ModuleList(own) for level, (_, own) in tuned.items()})
        return reader

    def copies_for(self, level: str) -> list[Classifier]:
        return [own for own in self.copies[level].children() if isinstance(own, Classifier)]

    def read_page(self, pixels: Tensor, values: NDArray[Any]) -> dict[str, list[tuple[str, float]]]:
        """The best class and its probability: one pair for the page, and one for each region."""
        found = {}
        for level, names in self.config.classes.items():
            answers = mean_answer(self.copies_for(level), pixels, values)
            chances, best = (answers[:1] if level == PAGE else answers[1:]).softmax(1).max(1)
            found[level] = [
                (names[n], p) for n, p in zip(best.tolist(), chances.tolist(), strict=True)
            ]
        return found
