"""FSDP2, and moving between sharded tensors and whole ones."""

from typing import Any

import torch
from torch import Tensor, nn

from stages.models.layers import repeated_blocks


def shard(model: nn.Module, device: torch.device, workers: int) -> None:
    """Spreads weights, gradients and optimiser state over the workers, a block at a time."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (workers,))
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    for module in [*repeated_blocks(model), model]:
        fully_shard(module, mesh=mesh)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """Every worker must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def laid_out_like(value: Tensor, weight: Any) -> Tensor:
    """A whole value, sharded or ordered in memory as the weight is, which fused kernels need."""
    if not is_sharded(weight):
        return torch.empty_like(weight).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    value = value.to(weight.device, weight.dtype)
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
