"""Batch norm whose results do not depend on how a batch is shared among workers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOMENTUM = 0.1


class GroupBatchNorm(nn.BatchNorm2d):
    """Called on one fixed group at a time. `update_statistics` averages all groups of a step."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.seen: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        # With a momentum of 1, the kernel leaves this group's own statistics in the two buffers.
        y = F.batch_norm(x, mean, variance, self.weight, self.bias, True, 1.0, self.eps)
        self.seen.append(torch.stack([mean, variance, torch.ones_like(mean)]))
        return y


def update_statistics(model: nn.Module, sum_over_workers: Callable[[Tensor], Tensor]) -> None:
    norms = [layer for layer in model.modules() if isinstance(layer, GroupBatchNorm) and layer.seen]
    if not norms:
        return
    sums = sum_over_workers(torch.cat([torch.stack(norm.seen).sum(0) for norm in norms], dim=1))
    averages = (sums[:2] / sums[2]).split([norm.num_features for norm in norms], dim=1)
    for norm, (mean, variance) in zip(norms, averages, strict=True):
        norm.running_mean.lerp_(mean, MOMENTUM)
        norm.running_var.lerp_(variance, MOMENTUM)
        norm.seen.clear()


def forget_statistics(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, GroupBatchNorm):
            layer.seen.clear()
