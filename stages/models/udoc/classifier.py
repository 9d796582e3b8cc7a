"""A document model with a head, to be fine-tuned on the labels of regions or of pages."""

from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stages.models.layers import linear
from stages.models.method import Encoded, Gather, Loss, Method, Regions, Samples
from stages.models.packing import to_device
from stages.models.tokenizer import Tokenizer
from stages.models.udoc.method import Udoc, UdocConfig, draw_masks, new_trunk
from stages.models.udoc.regions import NO_TARGET, REGION, START, Batch, collate, stretches

DROPOUT, MASKED_SENTENCES, MASKED_LOOKS, BOX_JITTER, SMOOTHING = 0.1, 0.15, 0.15, 0.1, 0.1
MOST_REGIONS_AT_ONCE = 256


class Classifier(Method):
    """A region is judged by its two outputs, and a page by its start mark and its mean region."""

    loss_weights = {"labels": 1.0}  # noqa: RUF012

    def __init__(
        self, config: UdocConfig, tokenizer: Tokenizer, sentence_width: int, classes: int
    ) -> None:
        super().__init__(config, tokenizer)
        self.looks, self.encoder = new_trunk(config, sentence_width)
        self.head = linear(2 * config.width, classes, gain=0.1)

    @classmethod
    def of(cls, model: Udoc, classes: int, pretrained: bool) -> Self:
        classifier = cls(model.config, model.tokenizer, model.sentences.width, classes)
        if pretrained:
            classifier.looks, classifier.encoder = deepcopy(model.looks), deepcopy(model.encoder)
        return classifier

    def answer(self, pixels: Tensor, values: NDArray[Any]) -> Tensor:
        """For one page: a row of log probabilities for itself, and then one for each region."""
        parts, device = stretches(Regions(values), MOST_REGIONS_AT_ONCE), self.head.weight.device
        ones = torch.ones(len(parts), dtype=torch.long)
        whole = Samples(pixels.expand(len(parts), -1, -1, -1), [], ones.bool(), [], ones, parts)
        batch = to_device(collate(MOST_REGIONS_AT_ONCE, whole), device)
        logits = self.logits(batch)
        own = logits[batch.kinds_T == START].mean(0, keepdim=True)
        return torch.cat([own, logits[batch.kinds_T == REGION]]).log_softmax(1).cpu()

    def collator(self) -> Callable[[Samples], Batch]:
        return partial(collate, self.config.context)

    def logits(self, batch: Batch) -> Tensor:
        """For each token. While it learns, contents are withheld and boxes moved at random."""
        packing, noise = batch.packing, float(self.training)
        looks_TD = self.looks(batch.pixels, batch.boxes_T4, packing)
        masked_2T = draw_masks(batch, noise * MASKED_SENTENCES, noise * MASKED_LOOKS)
        if self.training:
            batch = batch._replace(boxes_T4=_jittered(batch))
        states_TD = torch.cat(self.encoder(batch, looks_TD, masked_2T, noise * DROPOUT), dim=1)
        regions_T1 = (batch.kinds_T == REGION)[:, None]
        counts_B1 = packing.pad(regions_T1).sum(1).clamp_min(1)
        means_BD = packing.pad(states_TD * regions_T1).sum(1) / counts_B1
        states_TD = states_TD + means_BD[packing.rows_T] * (batch.kinds_T == START)[:, None]
        return self.head(states_TD).float()

    def forward(self, batch: Batch, objectives: Collection[str]) -> Encoded:
        targets_T = batch.targets_T.masked_fill(~batch.valid[batch.packing.rows_T], NO_TARGET)
        total = F.cross_entropy(
            self.logits(batch),
            targets_T,
            ignore_index=NO_TARGET,
            reduction="sum",
            label_smoothing=SMOOTHING,
        )
        return {"labels": torch.stack([total, (targets_T != NO_TARGET).sum()])[None]}

    def losses(self, encoded: Encoded, gather: Gather) -> dict[str, Loss]:
        return {"labels": Loss(*encoded["labels"].sum(0))}


def mean_answer(copies: Iterable[Classifier], pixels: Tensor, values: NDArray[Any]) -> Tensor:
    return torch.stack([copy.answer(pixels, values) for copy in copies]).mean(0)


def _jittered(batch: Batch) -> Tensor:
    """Each page is stretched and shifted as a whole."""
    draws = torch.rand(2, batch.packing.rows, 2, device=batch.boxes_T4.device) * 2 - 1
    stretch_T4, shift_T4 = BOX_JITTER * draws[:, batch.packing.rows_T].repeat(1, 1, 2)
    moves_T4 = (batch.boxes_T4 - 0.5) * 2 * stretch_T4 + shift_T4
    return batch.boxes_T4 + moves_T4 * (batch.kinds_T == REGION)[:, None]
