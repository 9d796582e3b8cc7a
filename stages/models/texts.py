"""Captions packed for a decoder whose lower half reads text alone."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stages.models.packing import Packing, ranges
from stages.models.tokenizer import Tokenizer


class Texts(NamedTuple):
    """Distinct captions, each as start, its tokens, and [CLS]."""

    tokens_T: Tensor
    packing: Packing
    cls_B: Tensor
    """For each sample, where its [CLS] is among the tokens."""
    decoded_U: Tensor
    """Where each sample's other tokens are: these go on to the multimodal layers."""
    decoded_packing: Packing
    targets_U: Tensor
    real_U: Tensor


def pack_texts(
    tokenizer: Tokenizer, context: int, texts: Sequence[str], shared: bool = True
) -> Texts:
    """If `shared`, equal captions pass the unimodal layers once, which pays with labels."""
    distinct = list(dict.fromkeys(texts) if shared else texts)
    numbers = {text: number for number, text in enumerate(distinct)}
    of_sample = [numbers[text] for text in texts] if shared else range(len(texts))
    return pack_tokens(tokenizer, tokenizer.encode(distinct, context - 2), of_sample)


def pack_tokens(
    tokenizer: Tokenizer, distinct: Sequence[list[int]], of_sample: Sequence[int]
) -> Texts:
    marked = ([tokenizer.start, *tokens, tokenizer.cls] for tokens in distinct)
    tokens = np.fromiter(chain.from_iterable(marked), np.int64)
    lengths = np.array([len(tokens) + 2 for tokens in distinct])
    starts, decoded_lengths = (lengths.cumsum() - lengths)[of_sample], lengths[of_sample] - 1
    decoded = ranges(starts, decoded_lengths)
    targets = tokens[decoded + 1]
    targets[targets == tokenizer.cls] = tokenizer.end
    packing, decoded_packing = Packing.of(lengths), Packing.of(decoded_lengths)
    return Texts(
        packing.fill(tokens),
        packing,
        torch.from_numpy(starts + decoded_lengths),
        decoded_packing.fill(decoded),
        decoded_packing,
        decoded_packing.fill(targets),
        decoded_packing.fill(np.ones(len(targets), np.float32)),
    )
