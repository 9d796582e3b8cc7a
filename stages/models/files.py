"""A model as files: weights as safetensors, the architecture as JSON, and the tokenizer."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pkgutil import resolve_name

import safetensors.torch
import torch
from torch import Tensor

from cluster.errors import Failure
from stages.models import METHODS, SAVED
from stages.models.method import Method, Model
from stages.models.tokenizer import Tokenizer

FORMAT = 1


def method_class(name: str) -> type[Method]:
    return resolve_name(METHODS[name].implementation)


def to_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    )


def model_files(method: str, model: Model, weights: Mapping[str, Tensor]) -> dict[str, bytes]:
    config = {"format": FORMAT, "method": method, "architecture": asdict(model.config)}
    return {
        "model.safetensors": to_safetensors(weights),
        "config.json": json.dumps(config, indent=1).encode(),
        "tokenizer.json": model.tokenizer.description.encode(),
    }


def load_model(read: Callable[[str], bytes]) -> Model:
    """Builds a model, ready to evaluate, from a function that returns a file's bytes by name."""
    config = json.loads(read("config.json"))
    if config.get("method") not in SAVED or config["format"] > FORMAT:
        raise Failure("This model was not made by Shardmill, or was made by a later release.")
    method: type[Model] = resolve_name(SAVED[config["method"]])
    architecture = method.config_type(**config["architecture"])
    with torch.random.fork_rng(devices=[]):
        model = method(architecture, Tokenizer(read("tokenizer.json").decode()))
    model.load_state_dict(safetensors.torch.load(read("model.safetensors")))
    return model.eval()
