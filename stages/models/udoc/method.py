"""UDoc's sizes, and its three objectives."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.models.layers import linear
from stages.models.method import Config, Encoded, Gather, Loss, Method, Recipe, Samples, Size
from stages.models.noise import uniform
from stages.models.sentences import SentenceEncoder, fetch_sentence_encoder
from stages.models.tokenizer import Tokenizer
from stages.models.udoc.encoder import Encoder
from stages.models.udoc.looks import Looks
from stages.models.udoc.quantiser import Quantised, Quantiser, share_in_use, usage_term
from stages.models.udoc.regions import COMPANY, REGION, SPELLING, SURFACE, Batch, collate

MASKED_LOOKS = 0.075
CONTRAST_TEMPERATURE = 0.1
FIRST_GUMBEL_TEMPERATURE, LAST_GUMBEL_TEMPERATURE = 2.0, 0.5


@dataclass(frozen=True, kw_only=True)
class UdocConfig(Config):
    """Its `context` is the most regions of a page that one training step sees."""

    width: int
    heads: int
    layers: int
    conv_widths: tuple[int, ...]
    """Empty for a ResNet-50."""
    codebooks: int = 2
    entries: int
    masked_sentences: float
    sentence_encoder: Mapping[str, Any] = field(default_factory=dict)


_TINY = UdocConfig(
    image_size=512, vocabulary=0, context=64, width=128, heads=4, layers=3,
    conv_widths=(16, 32, 48), entries=32, masked_sentences=0.3,
)  # fmt: skip
_SMALL = replace(_TINY, width=256, heads=8, layers=6, conv_widths=(32, 64, 128), entries=128)
_BASE = replace(
    _TINY, width=768, heads=12, layers=12, conv_widths=(), entries=320, masked_sentences=0.15
)


class Udoc(Method):
    config_type = UdocConfig
    sizes = {  # noqa: RUF012
        "tiny": Size(_TINY, Recipe(8, 256, {"muon": 8e-3, "adamw": 1.5e-3})),
        "small": Size(_SMALL, Recipe(32, 128, {"muon": 4e-3, "adamw": 7e-4})),
        "base": Size(_BASE, Recipe(64, 64, {"muon": 1e-4, "adamw": 1e-5}, 1e-4, "adamw")),
    }
    # The first is a mean over hundreds of values, and at equal weights the second would drown it.
    loss_weights = {"sentences": 10.0, "regions": 0.1, "codebook": 1.0, "alignment": 1.0}  # noqa: RUF012

    def __init__(self, config: UdocConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.sentences = SentenceEncoder(config.sentence_encoder, tokenizer)
        self.looks, self.encoder = new_trunk(config, self.sentences.width)
        self.quantiser = Quantiser(self.looks.width, config.width, config.codebooks, config.entries)
        self.sentence_head = linear(config.width, SPELLING + self.sentences.width, gain=0.2)
        self.region_head = linear(config.width, config.width)
        self.set_progress(0)

    @classmethod
    def with_sentence_encoder(cls, config: UdocConfig, name: str) -> Self:
        described, tokenizer, weights = fetch_sentence_encoder(name)
        model = cls(
            replace(config, sentence_encoder=described, vocabulary=tokenizer.size), tokenizer
        )
        model.sentences.backbone.load_state_dict(weights)
        return model

    def set_progress(self, done: float) -> None:
        cooling = LAST_GUMBEL_TEMPERATURE / FIRST_GUMBEL_TEMPERATURE
        self._temperature = FIRST_GUMBEL_TEMPERATURE * cooling**done

    def collator(self) -> Callable[[Samples], Batch]:
        return partial(collate, self.config.context)

    def encode(self, batch: Batch, masked_2T: Tensor) -> tuple[Tensor, Tensor]:
        looks_TD = self.looks(batch.pixels, batch.boxes_T4, batch.packing, masked_2T[1])
        return self.encoder(batch, looks_TD, masked_2T)

    def forward(self, batch: Batch, objectives: Collection[str]) -> Encoded:
        """A row for each page, of each objective's sum and its number of terms."""
        packing = batch.packing
        real_T = (batch.kinds_T == REGION) & batch.valid[packing.rows_T]
        masked_2T = draw_masks(batch, self.config.masked_sentences, MASKED_LOOKS) & real_T
        text_TD, look_TD = self.encode(batch, masked_2T)
        sentences_TD, encoded = batch.texts_TD[:, SURFACE:], {}

        def by_page(losses_T: Tensor, counted_T: Tensor) -> Tensor:
            return packing.pad(torch.stack([losses_T * counted_T, counted_T], dim=1)).sum(1)

        if "sentences" in objectives:
            guesses_TD = self.sentence_head(text_TD).to(sentences_TD.dtype)
            errors_TD = F.smooth_l1_loss(guesses_TD, batch.texts_TD[:, COMPANY:], reduction="none")
            errors_T = errors_TD[:, :SPELLING].mean(1) + errors_TD[:, SPELLING:].mean(1)
            encoded["sentences"] = by_page(errors_T, masked_2T[0])
        if "regions" in objectives or "codebook" in objectives:
            targets = self._targets(batch)
            if "regions" in objectives:
                contrast_T = _contrast(self.region_head(look_TD), targets, real_T, batch)
                encoded["regions"] = by_page(contrast_T, masked_2T[1])
            if "codebook" in objectives:
                usage_TN = (targets.chances_TCE * real_T[:, None, None]).flatten(1)
                encoded["usage"] = packing.pad(usage_TN).sum(1)
        if "alignment" in objectives:
            said, seen = (packing.pad(x_TD * real_T[:, None]) for x_TD in (sentences_TD, look_TD))
            encoded["alignment"] = alignment(said, seen, packing.pad(real_T[:, None]).sum((1, 2)))
        return encoded

    def losses(self, encoded: Encoded, gather: Gather) -> dict[str, Loss]:
        losses = {name: Loss(*x.sum(0)) for name, x in encoded.items() if name != "usage"}
        if "usage" in encoded:
            pages = encoded["usage"].new_full((), len(encoded["usage"]))
            losses["codebook"] = Loss(usage_term(self._usage(encoded, gather)) * pages, pages)
        return losses

    def figures(self, encoded: Encoded, gather: Gather) -> dict[str, Tensor]:
        if "usage" not in encoded:
            return {}
        return {"codebook_use": share_in_use(self._usage(encoded, gather))}

    def _usage(self, encoded: Encoded, gather: Gather) -> Tensor:
        totals_CE = gather(encoded["usage"]).sum(0).view(self.config.codebooks, -1)
        return totals_CE / totals_CE.sum(1, keepdim=True).clamp_min(1e-6)

    def _targets(self, batch: Batch) -> Quantised:
        with torch.no_grad():  # Or the CNN could make the task easy by making all looks alike.
            looks_TD = self.looks(batch.pixels, batch.boxes_T4, batch.packing)
        seeds_T = batch.seeds[batch.packing.rows_T] ^ batch.packing.positions_T
        draws = uniform(seeds_T, self.config.codebooks * self.config.entries, purpose=3)
        return self.quantiser(looks_TD, draws if self.training else None, self._temperature)


def new_trunk(config: UdocConfig, sentence_width: int) -> tuple[Looks, Encoder]:
    looks = Looks(config.conv_widths)
    text_inputs = SURFACE + sentence_width
    return looks, Encoder(text_inputs, looks.width, config.width, config.heads, config.layers)


def draw_masks(batch: Batch, sentences: float, looks: float) -> Tensor:
    """Of the texts, then of the looks."""
    packing = batch.packing
    draws = [uniform(batch.seeds, packing.length, purpose).flatten() for purpose in (1, 2)]
    masks = [x[packing.slots_T] < share for x, share in zip(draws, (sentences, looks), strict=True)]
    return torch.stack(masks) & (batch.kinds_T == REGION)


def _contrast(guesses_TD: Tensor, targets: Quantised, real_T: Tensor, batch: Batch) -> Tensor:
    """Each region against the others of its page, less those that have the same codes."""
    packing, dtype = batch.packing, targets.chances_TCE.dtype
    guesses, vectors = (
        packing.pad(F.normalize(x.to(dtype))) for x in (guesses_TD, targets.vectors_TD)
    )
    logits_BLL = (guesses @ vectors.mT).to(dtype) / CONTRAST_TEMPERATURE
    codes_BLC = packing.pad(targets.choices_TCE.argmax(2))
    rivals_BLL = (codes_BLC[:, :, None] != codes_BLC[:, None]).any(3)
    rivals_BLL &= packing.pad(real_T[:, None]).mT
    rivals_BLL |= torch.eye(packing.length, dtype=torch.bool, device=real_T.device)
    chances_BL = logits_BLL.masked_fill(~rivals_BLL, -torch.inf).log_softmax(2).diagonal(0, 1, 2)
    return -chances_BL.flatten()[packing.slots_T]


def alignment(sentences_BLD: Tensor, looks_BLD: Tensor, counts_B: Tensor) -> Tensor:
    """How far the two modalities' similarities among a page's regions differ. Padding is zero."""
    dtype = sentences_BLD.dtype
    said, seen = (F.normalize((x @ x.mT).to(dtype), dim=2) for x in (sentences_BLD, looks_BLD))
    errors_B = (said - seen).square().sum((1, 2)) / counts_B.clamp_min(1) ** 2
    return torch.stack([errors_B, counts_B > 0], dim=1)
