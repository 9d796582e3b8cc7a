"""Byte-level BPE, so that any text can be encoded."""

from collections.abc import Iterable, Sequence
from typing import Self

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

CHARACTERS_PER_TOKEN = 32  # Far above any real rate; it bounds the cost of a huge caption.


class Tokenizer:
    """The start, end and class marks are ids past the vocabulary, so no text can spell them."""

    def __init__(self, description: str) -> None:
        self.description = description
        self._bpe = tokenizers.Tokenizer.from_str(description)
        self._bpe.no_padding()
        self._bpe.no_truncation()
        words: int = self._bpe.get_vocab_size()
        self.start, self.end, self.cls = words, words + 1, words + 2
        self.size = words + 3

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> Self:
        """The vocabulary is smaller than `size` if the texts have too little to merge."""
        bpe = tokenizers.Tokenizer(models.BPE())
        bpe.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
        bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        bpe.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size - 3,
            min_frequency=2,
            show_progress=False,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        )
        bpe.train_from_iterator((text[:2000] for text in texts), trainer)
        return cls(bpe.to_str())

    def encode(self, texts: Sequence[str], limit: int) -> list[list[int]]:
        """The first `limit` tokens of each text, with no marks."""
        clipped = [text[: limit * CHARACTERS_PER_TOKEN] for text in texts]
        return [encoding.ids[:limit] for encoding in self._bpe.encode_batch_fast(clipped)]

    def encode_keeping_last(self, texts: Sequence[str], limit: int) -> list[list[int]]:
        """For a borrowed tokenizer, which adds an end mark of its own."""
        return [row[:-1][: limit - 1] + row[-1:] for row in self.encode(texts, 100 * limit)]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._bpe.decode([token for token in tokens if token < self.start]).strip()
