"""Random draws that belong to a sample, and so are the same on any worker, device or resume."""

import torch
from torch import Tensor

_MASK = (1 << 32) - 1


def uniform(seeds_B: Tensor, columns: int, purpose: int) -> Tensor:
    """Numbers in [0, 1), as a hash of each 32-bit seed, the purpose and the column."""
    counters = torch.arange(columns, device=seeds_B.device) + (purpose << 20)
    return (_mix(_mix(seeds_B)[:, None] ^ _mix(counters)) >> 8) / (1 << 24)


def dropout_mask(seeds_B: Tensor, columns: int, share: float, purpose: int) -> Tensor:
    return (uniform(seeds_B, columns, purpose) >= share) / (1 - share)


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & _MASK
    return x ^ (x >> 16)
