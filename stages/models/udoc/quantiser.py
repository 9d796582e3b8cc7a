"""Product quantisation by Gumbel-softmax, which turns looks into targets."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.models.layers import linear

USAGE_WEIGHT = 0.1


class Quantised(NamedTuple):
    vectors_TD: Tensor
    choices_TCE: Tensor
    """One-hot in each codebook, with the gradient of the soft choice."""
    chances_TCE: Tensor


class Quantiser(nn.Module):
    def __init__(self, inputs: int, width: int, codebooks: int, entries: int) -> None:
        super().__init__()
        self.choose = linear(inputs, codebooks * entries, gain=4)
        self.entries_CED = nn.Parameter(torch.randn(codebooks, entries, width // codebooks))
        self.out = linear(width // codebooks * codebooks, width)

    def forward(self, looks_TD: Tensor, uniform_TN: Tensor | None, temperature: float) -> Quantised:
        """Without a uniform draw for each entry, it takes the likeliest."""
        logits = self.choose(F.layer_norm(looks_TD, looks_TD.shape[1:])).to(self.entries_CED.dtype)
        noisy = logits if uniform_TN is None else logits + _gumbel(uniform_TN)
        shape = self.entries_CED.shape[:2]
        soft = (noisy.unflatten(1, shape) / temperature).softmax(2)
        choices = F.one_hot(soft.argmax(2), shape[1]) + (soft - soft.detach())
        picked = torch.einsum("tce,ced->tcd", choices, self.entries_CED).flatten(1)
        return Quantised(self.out(picked), choices, logits.unflatten(1, shape).softmax(2))


def _gumbel(uniform: Tensor) -> Tensor:
    return -(-uniform.clamp(1e-6, 1 - 1e-6).log()).log()


def usage_term(usage_CE: Tensor) -> Tensor:
    """Least where every entry is used alike. Each codebook's usage adds up to 1."""
    return USAGE_WEIGHT * (usage_CE * usage_CE.clamp_min(1e-12).log()).mean()


def share_in_use(usage_CE: Tensor) -> Tensor:
    """The perplexity, as a share of the entries."""
    return torch.special.entr(usage_CE).sum(1).exp().mean() / usage_CE.shape[1]
