"""Contrastive fine-tuning of both towers of a Hugging Face CLIP or SigLIP model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.errors import Failure
from stages.models.method import Config, Encoded, Gather, Loss, Method, Recipe, Samples, Size
from stages.models.objectives import contrastive_loss, sigmoid_loss
from stages.models.pretrained import (
    Normalise,
    Pretrained,
    build_transformer,
    config_of,
    hub_file,
    load_transformer,
    loading,
    preprocessing,
)
from stages.models.tokenizer import Tokenizer

LARGEST_SCALE = {"clip": 100.0, "siglip": torch.inf}
USUAL_STORED_SIDE = 256


@dataclass(frozen=True, kw_only=True)
class ClipConfig(Config):
    pretrained: Mapping[str, Any] = field(default_factory=dict)


class Batch(NamedTuple):
    pixels: Tensor
    tokens_BL: Tensor
    valid: Tensor


def _tokens(tokenizer: Tokenizer, config: ClipConfig, texts: Sequence[str]) -> Tensor:
    rows = tokenizer.encode_keeping_last(texts, config.context)
    described = config.pretrained["config"]
    # SigLIP reads its last position, and was trained on rows padded to the whole context.
    if described["model_type"] == "siglip":
        length, pad = config.context, described["text_config"]["pad_token_id"]
    else:
        length, pad = max(map(len, rows)), rows[0][-1]
    return torch.tensor([row + [pad] * (length - len(row)) for row in rows])


def _collate(tokenizer: Tokenizer, config: ClipConfig, samples: Samples) -> Batch:
    return Batch(samples.pixels, _tokens(tokenizer, config, samples.captions), samples.valid)


class Clip(Pretrained, Method):
    """It keeps the loss that the model was trained with: softmax for CLIP, sigmoid for SigLIP."""

    config_type = ClipConfig
    sizes = {  # noqa: RUF012
        "pretrained": Size(
            ClipConfig(image_size=224, vocabulary=0, context=0),
            Recipe(128, 128, {"muon": 1e-5, "adamw": 1e-5}, optimizer="adamw"),
        )
    }
    loss_weights = {"contrastive": 1.0}  # noqa: RUF012

    def __init__(self, config: ClipConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.kind = config.pretrained["config"]["model_type"]
        self.normalise = Normalise(config.pretrained)
        self.towers = build_transformer(config.pretrained["config"])
        for name in ("logit_scale", "logit_bias"):
            if (scalar := getattr(self.towers, name, None)) is not None:
                scalar.data = scalar.data.reshape(1)  # FSDP cannot shard a scalar.

    @classmethod
    def from_hub(cls, repository: str) -> Self:
        with loading(f"hf:{repository}"):
            towers, facts = load_transformer(repository), preprocessing(repository)
            tokenizer = Tokenizer(hub_file(repository, "tokenizer.json").decode())
        if (kind := towers.config.model_type) not in LARGEST_SCALE:
            raise Failure(f"hf:{repository} is a {kind} model; name a CLIP or SigLIP one.")
        text = towers.config.text_config
        config = ClipConfig(
            image_size=facts["image_size"],
            stored_with={"image_size": max(USUAL_STORED_SIDE, facts["image_size"])},
            vocabulary=text.vocab_size,
            context=text.max_position_embeddings,
            pretrained={"name": f"hf:{repository}", "config": config_of(towers), **facts},
        )
        model = cls(config, tokenizer)
        shapes = {name: value.shape for name, value in model.towers.state_dict().items()}
        model.towers.load_state_dict({n: x.view(shapes[n]) for n, x in towers.state_dict().items()})
        return model.eval()

    def collator(self) -> Callable[[Samples], Batch]:
        return partial(_collate, self.tokenizer, self.config)

    def forward(self, batch: Batch, objectives: Collection[str]) -> Encoded:
        images, texts = (
            self.embed_images(batch.pixels) * self.scale(),
            self._embed_tokens(batch.tokens_BL),
        )
        encoded = {"images": images, "texts": texts, "valid": batch.valid.to(images.dtype)}
        if self.kind == "siglip":
            encoded["bias"] = self.towers.logit_bias.expand(len(images))
        return encoded

    def losses(self, encoded: Encoded, gather: Gather) -> dict[str, Loss]:
        pairs = encoded["images"], encoded["texts"], encoded["valid"]
        if "bias" in encoded:
            return {"contrastive": sigmoid_loss(*pairs, encoded["bias"], gather)}
        return {"contrastive": contrastive_loss(*pairs, gather)}

    def scale(self) -> Tensor:
        return self.towers.logit_scale.exp().clamp(max=LARGEST_SCALE[self.kind])

    def embed_images(self, images: Tensor) -> Tensor:
        resized = self.config.image_size != self.config.pretrained["image_size"]
        output = self.towers.get_image_features(
            self.normalise(images), interpolate_pos_encoding=resized
        )
        return F.normalize(output.pooler_output.to(self.normalise.mean.dtype))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self._embed_tokens(
            _tokens(self.tokenizer, self.config, texts).to(self.normalise.mean.device)
        )

    def _embed_tokens(self, tokens_BL: Tensor) -> Tensor:
        return F.normalize(
            self.towers.get_text_features(tokens_BL).pooler_output.to(self.normalise.mean.dtype)
        )
