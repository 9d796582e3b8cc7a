"""Muon for hidden matrices, and fused AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from stages.models.method import Method
from stages.pretrain.sharding import is_sharded, laid_out_like, whole

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 4
MOMENTUM = 0.85
ADAMW_RATE_BESIDE_MUON = 0.3


class Muon(Optimizer):
    """Orthogonalised momentum (Jordan et al. 2024), scaled so that AdamW's rates carry over.

    torch's own takes no convolutions, and always works in bfloat16, which most CPUs emulate.
    """

    def __init__(self, weights: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": 0.0, "rate": 1.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
        for shape, weights in by_shape.items():
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            looks = torch._foreach_lerp(gradients, momenta, MOMENTUM)
            ahead = torch.stack([whole(look) for look in looks]).flatten(2)
            stacked = _orthogonalise(ahead, self.dtype).to(ahead.dtype).contiguous()
            updates = list(stacked.view(-1, *shape))
            if is_sharded(weights[0]):
                updates = list(map(laid_out_like, updates, weights))
            rate = group["lr"] * 0.2 * max(ahead.shape[1:]) ** 0.5
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-rate)


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    a, b, c = NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def build_optimizers(
    model: Method, name: str, weight_decay: float, dtype: torch.dtype, tower_rate: float = 1
) -> list[Optimizer]:
    """Each group's `rate` multiplies the learning rate. Only our own hidden matrices decay."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    kinds = {id(layer.weight): "matrix" for layer in layers}
    kinds |= dict.fromkeys(map(id, model.pretrained_weights()), "tower")
    weights = defaultdict(list)
    for weight in model.parameters():
        if weight.requires_grad:
            weights[kinds.get(id(weight), "other")].append(weight)
    groups: list[dict[str, Any]] = [
        {"params": weights["other"], "rate": ADAMW_RATE_BESIDE_MUON if name == "muon" else 1.0},
        {"params": weights["tower"], "rate": tower_rate},
    ]
    optimizers: list[Optimizer] = []
    if name == "muon":
        optimizers.append(Muon(weights["matrix"], weight_decay, dtype))
    else:
        groups.append({"params": weights["matrix"], "rate": 1.0, "weight_decay": weight_decay})
    return [*optimizers, AdamW(groups, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.0, fused=True)]
