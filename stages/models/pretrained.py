"""Image backbones from timm and Hugging Face, as towers.

A backbone is described by plain data, from which it can be built again without the hub.
"""

import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cluster.errors import Failure

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
Description = Mapping[str, Any]


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # From the hub, the network, transformers or timm.
        raise Failure(f"Cannot load {name}: {str(error).splitlines()[0]}") from error


def hub_file(repository: str, name: str) -> bytes:
    """From a Hugging Face repository, or from a folder laid out like one."""
    from huggingface_hub import hf_hub_download

    local = os.path.isdir(repository)
    return Path(
        os.path.join(repository, name) if local else hf_hub_download(repository, name)
    ).read_bytes()


def preprocessing(repository: str) -> dict[str, Any]:
    """The mean, deviation and image size that a Hugging Face model was trained with."""
    fields = json.loads(hub_file(repository, "preprocessor_config.json"))
    size = (fields.get("do_center_crop") and fields.get("crop_size")) or fields.get("size") or 224
    return {
        "mean": fields.get("image_mean") or IMAGENET["mean"],
        "std": fields.get("image_std") or IMAGENET["std"],
        "image_size": min(filter(None, size.values())) if isinstance(size, dict) else size,
    }


def load_transformer(repository: str) -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(repository, use_safetensors=True, dtype=torch.float32)


def build_transformer(config: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModel

    return AutoModel.from_config(AutoConfig.for_model(**config), dtype=torch.float32)


def config_of(transformer: Any) -> dict[str, Any]:
    config = json.loads(transformer.config.to_json_string(use_diff=False))
    return {
        key: value
        for key, value in config.items()
        if key not in ("_name_or_path", "id2label", "label2id")
    }


def fetch_backbone(name: str) -> tuple[Description, dict[str, Tensor]]:
    """The description and weights of `hf:ORG/NAME` or `timm:NAME`."""
    library, _, path = name.partition(":")
    with loading(name):
        if library == "timm":
            import timm

            backbone = timm.create_model(path, pretrained=True, num_classes=0)
            usual: Any = backbone.pretrained_cfg
            facts = {
                "mean": usual["mean"],
                "std": usual["std"],
                "image_size": usual["input_size"][-1],
            }
            return {"name": name, "timm": usual["architecture"], **facts}, backbone.state_dict()
        whole = load_transformer(path)
        weights = whole.state_dict()
        if hasattr(whole, "vision_model"):  # Of an image-text model, take the image half.
            config = whole.config.vision_config
            whole = build_transformer(json.loads(config.to_json_string(use_diff=False)))
            weights = {
                key: weights.get(key, weights.get(f"vision_model.{key}"))
                for key in whole.state_dict()
            }
        return {"name": name, "config": config_of(whole), **preprocessing(path)}, weights


class Normalise(nn.Module):
    """From uint8 pixels to what a pretrained model expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, description: Description) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(description[name]), persistent=False)

    def forward(self, pixels_BHWC: Tensor) -> Tensor:
        return ((pixels_BHWC[..., :3] - self.mean) / self.std).permute(0, 3, 1, 2)


class Pretrained(nn.Module):
    """Stays in evaluation mode even while it learns.

    So it has no dropout and keeps its batch statistics, and gives every worker the same function.
    """

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class PretrainedTower(Pretrained):
    def __init__(self, description: Description, image_size: int) -> None:
        super().__init__()
        self.normalise = Normalise(description)
        self._options: dict[str, Any] = {}
        if "timm" in description:
            self.backbone = _timm_backbone(description["timm"])
        else:
            self.backbone = build_transformer(description["config"])
            if "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters:
                self._options["interpolate_pos_encoding"] = image_size != description["image_size"]
        self.eval()
        try:
            with torch.no_grad():
                blank = torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8)
                self.tokens, self.width = self.features(blank).shape[1:]
        except (RuntimeError, ValueError, AssertionError) as error:
            raise Failure(
                f"{description['name']} cannot take images of {image_size} px: {error}"
            ) from error

    def features(self, pixels_BHWC: Tensor) -> Tensor:
        x = self.normalise(pixels_BHWC)
        if hasattr(self.backbone, "forward_features"):
            grid = self.backbone.forward_features(x)
        else:
            grid = self.backbone(pixel_values=x, **self._options).last_hidden_state
        if grid.ndim == 4 and getattr(self.backbone, "output_fmt", "NCHW") != "NHWC":
            grid = grid.permute(0, 2, 3, 1)
        return F.layer_norm(grid.flatten(1, -2), grid.shape[-1:])

    def forward(self, pixels: Tensor, groups: Sequence[int]) -> Tensor:
        """Takes pixels, or the features that a frozen backbone gave for them earlier."""
        return pixels if pixels.is_floating_point() else self.features(pixels)


def _timm_backbone(architecture: str) -> Any:
    import timm

    try:
        return timm.create_model(architecture, num_classes=0, dynamic_img_size=True)
    except TypeError:  # Only transformers with position tables need, and take, that option.
        return timm.create_model(architecture, num_classes=0)
