"""A document model with a head, to be fine-tuned on the labels of regions or of pages."""

from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.models.layers import linear
from stages.models.method import Encoded, Gather, Loss, Method, Samples
from stages.models.udoc.method import Udoc, draw_masks, new_trunk
from stages.models.udoc.regions import NO_TARGET, REGION, START, Batch, collate

DROPOUT, MASKED_SENTENCES, MASKED_LOOKS, BOX_JITTER, SMOOTHING = 0.1, 0.15, 0.15, 0.1, 0.1


class Classifier(Method):
    """A region is judged by its two outputs, and a page by its start mark and its mean region."""

    loss_weights = {"labels": 1.0}  # noqa: RUF012

    def __init__(self, model: Udoc, classes: int, pretrained: bool) -> None:
        super().__init__(model.config, model.tokenizer)
        if pretrained:
            self.looks, self.encoder = deepcopy(model.looks), deepcopy(model.encoder)
        else:
            self.looks, self.encoder = new_trunk(model.config, model.sentences.width)
        self.head = linear(2 * model.config.width, classes, gain=0.1)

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


def _jittered(batch: Batch) -> Tensor:
    """Each page is stretched and shifted as a whole."""
    draws = torch.rand(2, batch.packing.rows, 2, device=batch.boxes_T4.device) * 2 - 1
    stretch_T4, shift_T4 = BOX_JITTER * draws[:, batch.packing.rows_T].repeat(1, 1, 2)
    moves_T4 = (batch.boxes_T4 - 0.5) * 2 * stretch_T4 + shift_T4
    return batch.boxes_T4 + moves_T4 * (batch.kinds_T == REGION)[:, None]
