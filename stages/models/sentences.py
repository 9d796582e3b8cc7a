"""A frozen Hugging Face text encoder, whose mean token is a sentence's vector."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.batching import batched
from stages.models.pretrained import (
    Description,
    Pretrained,
    build_transformer,
    config_of,
    hub_file,
    load_transformer,
    loading,
)
from stages.models.tokenizer import Tokenizer

MOST_TOKENS, SENTENCES_PER_BATCH = 128, 64


def fetch_sentence_encoder(name: str) -> tuple[Description, Tokenizer, dict[str, Tensor]]:
    """The description, tokenizer and weights of `hf:ORG/NAME`."""
    repository = name.removeprefix("hf:")
    with loading(name):
        tokenizer = Tokenizer(hub_file(repository, "tokenizer.json").decode())
        encoder = load_transformer(repository)
    return {"name": name, "config": config_of(encoder)}, tokenizer, encoder.state_dict()


class SentenceEncoder(Pretrained):
    def __init__(self, description: Description, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.backbone = build_transformer(description["config"]).requires_grad_(False)
        self.width: int = self.backbone.config.hidden_size
        self.eval()

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """On the CPU, scaled so that each value is about 1 in size."""
        distinct = list(dict.fromkeys(texts))
        rows = self.tokenizer.encode_keeping_last(distinct, MOST_TOKENS)
        vectors = torch.zeros(len(distinct), self.width)
        by_length = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        for batch in batched(by_length, SENTENCES_PER_BATCH):
            vectors[batch] = self._pooled([rows[index] for index in batch]).to(vectors)
        places = {text: index for index, text in enumerate(distinct)}
        return F.normalize(vectors)[[places[text] for text in texts]] * self.width**0.5

    def _pooled(self, rows: list[list[int]]) -> Tensor:
        length, device = max(1, *map(len, rows)), self.backbone.device
        tokens_BL = torch.tensor([row + [-1] * (length - len(row)) for row in rows], device=device)
        real_BL = tokens_BL >= 0
        states = self.backbone(input_ids=tokens_BL * real_BL, attention_mask=real_BL.long())
        return (states.last_hidden_state.float() * real_BL[..., None]).sum(1)
