"""Small models and batches, which need only torch and tokenizers."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from stages.models.coca import Coca
from stages.models.method import Regions, Samples
from stages.models.tokenizer import Tokenizer
from stages.models.udoc.method import Udoc
from stages.models.udoc.regions import SURFACE, collate
from stages.pretrain.optimizers import build_optimizers
from stages.pretrain.shares import group_sizes, micro_batches
from stages.pretrain.team import Team
from stages.pretrain.trainer import Trainer

TEXTS = [
    "a cat", "two dogs on a long wet beach", "a cat", "an owl at night", "x",
    "a red bus in the rain", "the sea", "three green apples", "a hat", "a cat and a hat",
]  # fmt: skip
BOTH = ("contrastive", "caption")
CPU = Team(torch.device("cpu"))
VIT = {"conv_widths": (), "patch": 8, "image_layers": 2, "image_hidden": 64}


def small_coca(**changes):
    tokenizer = Tokenizer.train(TEXTS * 2, 300)
    config = replace(Coca.sizes["tiny"].config, image_size=32, vocabulary=tokenizer.size)
    torch.manual_seed(0)
    return Coca(replace(config, **{"conv_widths": (8, 16), "width": 24} | changes), tokenizer)


def samples(texts=TEXTS, seed=0, invalid=()):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randint(0, 256, (len(texts), 4, 4, 3), generator=generator, dtype=torch.uint8)
    images = coarse.repeat_interleave(8, 1).repeat_interleave(8, 2)
    valid = torch.tensor([number not in invalid for number in range(len(texts))])
    return Samples(images, texts, valid, group_sizes(len(texts)), torch.arange(len(texts)))


def trainer_and_batches(
    model, whole, team=CPU, limit=100, weights=Coca.loss_weights, dtype=torch.float32
):
    """A trainer, and this worker's micro-batches of the whole batch."""
    first, parts = micro_batches(len(whole.images), team.rank, team.size, limit)
    batches, start = [], first
    for groups in parts:
        own = slice(start, start := start + sum(groups))
        batches.append(
            model.collator()(
                Samples(*(field[own] for field in whole[:3]), groups, whole.seeds[own])
            )
        )
    gather = partial(team.gather, places=slice(first, start), batch_size=len(whole.images))
    model.to(team.device)
    return Trainer(
        model, build_optimizers(model, "muon", 0.1, dtype), weights, team, gather, dtype
    ), batches


BERT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
BERT |= {"model_type": "bert", "vocab_size": 300}
TOKENIZER = Tokenizer.train(TEXTS * 2, 300)


def small_udoc(size="tiny", **changes):
    torch.manual_seed(0)
    config = replace(Udoc.sizes[size].config, sentence_encoder={"config": BERT}, image_size=64)
    return Udoc(replace(config, **changes), TOKENIZER)


def pages(*counts, first=0):
    """Each page depends on its number alone."""
    pixels, regions = [], []
    for number, count in enumerate(counts, first):
        rng = np.random.default_rng(number)
        corners = rng.uniform(0, 0.7, (count, 2))
        boxes = np.hstack([corners, corners + rng.uniform(0.05, 0.3, (count, 2))])
        regions.append(Regions(np.hstack([boxes, rng.normal(size=(count, SURFACE + 16))])))
        pixels.append(rng.integers(0, 256, (64, 64, 4), np.uint8))
    valid, seeds = torch.ones(len(counts), dtype=torch.bool), torch.arange(len(counts)) + first
    return collate(64, Samples(torch.tensor(np.array(pixels)), [], valid, [], seeds, regions))


def udoc_gradients(parts, team=CPU, dtype=torch.float32):
    model = small_udoc().to(team.device)
    trainer = Trainer(model, [], Udoc.loss_weights, team, lambda x: x, dtype)
    figures = trainer.find_gradients(parts)
    return torch.cat(
        [w.grad.flatten().cpu() for w in model.parameters() if w.requires_grad]
    ), figures
