"""CoCa: Contrastive Captioners are Image-Text Foundation Models (Yu et al., arXiv 2205.01917)."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.models.layers import Block, Pooler
from stages.models.method import Config, Encoded, Gather, Loss, Method, Recipe, Samples, Size
from stages.models.noise import dropout_mask, uniform
from stages.models.objectives import contrastive_loss, token_loss
from stages.models.packing import to_device
from stages.models.precision import active_dtype
from stages.models.pretrained import PretrainedTower, fetch_backbone
from stages.models.texts import Texts, pack_texts, pack_tokens
from stages.models.tokenizer import Tokenizer
from stages.models.towers import ConvTower, VisionTransformer

INITIAL_TEMPERATURE = 0.07
LOWEST_TEMPERATURE = 0.01
LARGEST_USUAL_TOWER_SIZE = 256
DROPOUT, FROZEN_WEIGHT_DECAY = 0.3, 1.0  # Both only beside a frozen tower.


@dataclass(frozen=True, kw_only=True)
class CocaConfig(Config):
    width: int
    heads: int
    text_layers: int
    """In each half of the decoder."""
    text_hidden: int
    queries: int
    pretrained: Mapping[str, Any] | None = None
    """Describes a borrowed image tower. Without one, the tower is one of the next two."""
    conv_widths: Sequence[int] = ()
    patch: int = 0
    image_layers: int = 0
    image_hidden: int = 0
    image_width: int = 0
    """By default the text's."""


_BASE = CocaConfig(
    image_size=288, vocabulary=64_000, context=64, queries=256, patch=18,
    width=768, heads=12, image_layers=12, image_hidden=3072, text_layers=12, text_hidden=3072,
)  # fmt: skip
_LARGE = replace(_BASE, width=1024, heads=16, image_layers=24, image_hidden=4096, text_hidden=4096)
_FULL = replace(
    _LARGE, width=1408, image_layers=40, image_hidden=6144, text_layers=18, text_hidden=5632
)
_B32 = replace(
    _BASE, image_size=224, patch=32, image_width=768, vocabulary=32_000, queries=32,
    width=512, heads=8, text_hidden=2048,
)  # fmt: skip
_SMALL = CocaConfig(
    image_size=128, vocabulary=8192, context=48, queries=16, conv_widths=(48, 96, 192, 256),
    width=256, heads=4, text_layers=2, text_hidden=1024,
)  # fmt: skip
_TINY = CocaConfig(
    image_size=64, vocabulary=2048, context=32, queries=4, conv_widths=(32, 64, 128),
    width=96, heads=3, text_layers=1, text_hidden=192,
)  # fmt: skip
_LARGE_LR = {"muon": 8e-4, "adamw": 5e-4}


class Batch(NamedTuple):
    pixels: Tensor
    texts: Texts
    valid: Tensor
    groups: Sequence[int]
    seeds: Tensor


def _collate(tokenizer: Tokenizer, context: int, shared: bool, samples: Samples) -> Batch:
    texts = pack_texts(tokenizer, context, samples.captions, shared)
    return Batch(samples.pixels, texts, samples.valid, samples.groups, samples.seeds)


def _tower(config: CocaConfig) -> ConvTower | VisionTransformer | PretrainedTower:
    if config.pretrained:
        return PretrainedTower(config.pretrained, config.image_size)
    if config.conv_widths:
        return ConvTower(config.image_size, config.conv_widths)
    width = config.image_width or config.width
    shape = (width, config.heads * width // config.width, config.image_hidden, config.image_layers)
    return VisionTransformer(config.image_size, config.patch, *shape)


def _thinned(tokens_BSD: Tensor, seeds: Tensor) -> Tensor:
    """The first token, which is often a summary, and half of the others, less some channels."""
    count, slots, width = tokens_BSD.shape
    draws_BS = uniform(seeds, slots, purpose=0).index_fill(1, seeds.new_zeros(1), -1)
    kept_BK = draws_BS.argsort(stable=True)[:, : slots // 2 + 1]
    kept_BK += slots * torch.arange(count, device=seeds.device)[:, None]
    kept_BKD = tokens_BSD.flatten(0, 1).index_select(0, kept_BK.flatten()).view(count, -1, width)
    return kept_BKD * dropout_mask(seeds, width, DROPOUT, purpose=1)[:, None].to(tokens_BSD.dtype)


class Coca(Method):
    config_type = CocaConfig
    sizes = {  # noqa: RUF012
        "tiny": Size(_TINY, Recipe(256, 1024, {"muon": 0.012, "adamw": 0.002})),
        "small": Size(_SMALL, Recipe(256, 1024, {"muon": 0.005, "adamw": 0.001})),
        "b32": Size(_B32, Recipe(1024, 1024, _LARGE_LR)),
        "base": Size(_BASE, Recipe(4096, 256, _LARGE_LR, weight_decay=0.01)),
        "large": Size(_LARGE, Recipe(4096, 128, _LARGE_LR, weight_decay=0.01)),
        "full": Size(_FULL, Recipe(4096, 64, _LARGE_LR, weight_decay=0.01)),
    }
    loss_weights = {"contrastive": 1.0, "caption": 2.0}  # noqa: RUF012

    def __init__(self, config: CocaConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        width, heads = config.width, config.heads
        self.tower = _tower(config)
        self.caption_pooler = Pooler(self.tower.width, width, heads, config.queries)
        self.contrastive_pooler = Pooler(width, width, heads, 1)

        block = partial(Block, width, heads, config.text_hidden, 2 * config.text_layers)
        self.token_embedding = nn.Parameter(0.2 * torch.randn(config.vocabulary, width))
        self.position_embedding = nn.Parameter(0.1 * torch.randn(config.context, width))
        self.unimodal = nn.ModuleList(block() for _ in range(config.text_layers))
        self.text_norm = nn.LayerNorm(width)
        self.multimodal = nn.ModuleList(block(cross=True) for _ in range(config.text_layers))
        self.head_norm = nn.LayerNorm(width)
        self.head = nn.Parameter(0.02 * torch.randn(config.vocabulary, width))
        self.log_scale = nn.Parameter(torch.tensor([-math.log(INITIAL_TEMPERATURE)]))

    @classmethod
    def with_tower(
        cls, config: CocaConfig, tokenizer: Tokenizer, name: str, image_size: int | None
    ) -> Self:
        described, weights = fetch_backbone(name)
        size = image_size or min(described["image_size"], LARGEST_USUAL_TOWER_SIZE)
        model = cls(replace(config, pretrained=described, image_size=size), tokenizer)
        model.get_submodule("tower.backbone").load_state_dict(weights)
        return model

    @property
    def recipe(self) -> Recipe:
        usual = super().recipe
        return replace(usual, weight_decay=FROZEN_WEIGHT_DECAY) if self.frozen_tower() else usual

    def collator(self) -> Callable[[Samples], Batch]:
        return partial(_collate, self.tokenizer, self.config.context, not self.frozen_tower())

    def forward(self, batch: Batch, objectives: Collection[str]) -> Encoded:
        texts, valid = batch.texts, batch.valid.to(self.head.dtype)
        # A frozen tower gives the same features every epoch, which would soon be learnt by heart.
        seeds = batch.seeds if self.training and self.frozen_tower() else None
        pooled_BQD = self.pool(batch.pixels, batch.groups, seeds)
        states_TD = self.read(texts, seeds)
        encoded = {}
        if "contrastive" in objectives:
            encoded["images"] = self._image_embedding(pooled_BQD) * self.scale()
            encoded["texts"] = self._text_embedding(states_TD, texts)
            encoded["valid"] = valid
        if "caption" in objectives:
            counted_U = texts.real_U * valid[texts.decoded_packing.rows_T]
            decoded_UD = self.decode(states_TD, texts, pooled_BQD)
            encoded["caption"] = token_loss(decoded_UD, self.head, texts.targets_U, counted_U)[None]
            encoded["tokens"] = counted_U.sum()[None]
        return encoded

    def losses(self, encoded: Encoded, gather: Gather) -> dict[str, Loss]:
        losses = {}
        if "images" in encoded:
            pairs = encoded["images"], encoded["texts"], encoded["valid"]
            losses["contrastive"] = contrastive_loss(*pairs, gather)
        if "caption" in encoded:
            losses["caption"] = Loss(encoded["caption"].sum(), encoded["tokens"].sum())
        return losses

    def pool(
        self, images: Tensor, groups: Sequence[int] = (), seeds: Tensor | None = None
    ) -> Tensor:
        tokens_BSD = self.tower(images, groups or [len(images)])
        if seeds is not None:
            tokens_BSD = _thinned(tokens_BSD, seeds)
        # Lowered once here, rather than by every layer that reads it.
        return self.caption_pooler(tokens_BSD).to(active_dtype(self.head))

    def read(self, texts: Texts, seeds: Tensor | None = None) -> Tensor:
        """The unimodal half of the decoder."""
        x_TD = F.embedding(texts.tokens_T, self.token_embedding)
        positions_T = texts.packing.positions_T.clamp_max(self.config.context - 1)
        x_TD = x_TD + F.embedding(positions_T, self.position_embedding)
        if seeds is not None:
            draws_T = seeds[texts.packing.rows_T] ^ positions_T
            x_TD = x_TD * dropout_mask(draws_T, x_TD.shape[1], DROPOUT, purpose=2)
        for block in self.unimodal:
            x_TD = block(x_TD, texts.packing)
        return x_TD

    def decode(self, states_TD: Tensor, texts: Texts, pooled_BQD: Tensor) -> Tensor:
        """The multimodal half, up to the head."""
        x_UD = states_TD.index_select(0, texts.decoded_U)
        for block in self.multimodal:
            x_UD = block(x_UD, texts.decoded_packing, pooled_BQD)
        return self.head_norm(x_UD)

    def scale(self) -> Tensor:
        return self.log_scale.clamp(max=-math.log(LOWEST_TEMPERATURE)).exp()

    def embed_images(self, images: Tensor) -> Tensor:
        return self._image_embedding(self.pool(images))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        packed = to_device(pack_texts(self.tokenizer, self.config.context, texts), self.head.device)
        return self._text_embedding(self.read(packed), packed)

    def caption(self, images: Tensor) -> list[str]:
        """Greedy."""
        pooled_BQD, end = self.pool(images), self.tokenizer.end
        written: list[list[int]] = [[] for _ in images]
        going = list(range(len(images)))
        for length in range(self.config.context - 2):
            # Equal beginnings, which are common, pass the unimodal layers once.
            numbers: dict[tuple[int, ...], int] = {}
            own = [numbers.setdefault(tuple(written[row]), len(numbers)) for row in going]
            texts = to_device(
                pack_tokens(self.tokenizer, list(map(list, numbers)), own), images.device
            )
            states_UD = self.decode(self.read(texts), texts, pooled_BQD[going])
            last_BD = texts.decoded_packing.pad(states_UD)[:, length]
            tokens = F.linear(last_BD, self.head[: end + 1]).argmax(1).tolist()
            for row, token in zip(going, tokens, strict=True):
                written[row].append(token)
            if not (going := [row for row in going if written[row][-1] != end]):
                break
        return list(map(self.tokenizer.decode, written))

    def _image_embedding(self, pooled_BQD: Tensor) -> Tensor:
        return F.normalize(self.contrastive_pooler(pooled_BQD)[:, 0].to(self.head.dtype))

    def _text_embedding(self, states_TD: Tensor, texts: Texts) -> Tensor:
        return F.normalize(self.text_norm(states_TD.index_select(0, texts.cls_B)))
