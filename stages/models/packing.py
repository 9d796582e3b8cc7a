"""Sequences of unequal length, laid end to end so that linear layers never see padding."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Nested = TypeVar("Nested")


class Packing(NamedTuple):
    """Real tokens come first. Fillers then round their number up, in spare slots that no real
    token attends to, because a new shape makes matrix libraries build a new kernel."""

    slots_T: Tensor
    """Each token's place in the flattened rows x length grid that attention works on."""
    rows: int
    length: int

    @classmethod
    def of(cls, lengths: NDArray[np.int64]) -> Self:
        rows, tokens = len(lengths), int(lengths.sum())
        length = -(-int(lengths.max()) // 4) * 4
        starts = np.arange(rows) * length
        fillers = -tokens % (1 << max(0, tokens.bit_length() - 5))  # At most a sixteenth.
        spare = ranges(starts + lengths, length - lengths)[:fillers]
        return cls(torch.from_numpy(np.concatenate([ranges(starts, lengths), spare])), rows, length)

    def fill(self, values: NDArray[Any]) -> Tensor:
        """A value for each real token, then a zero for each filler."""
        return torch.from_numpy(np.pad(values, (0, len(self.slots_T) - len(values))))

    @property
    def positions_T(self) -> Tensor:
        return self.slots_T % self.length

    @property
    def rows_T(self) -> Tensor:
        return self.slots_T // self.length

    def pad(self, x_TD: Tensor) -> Tensor:
        grid = x_TD.new_zeros(self.rows * self.length, x_TD.shape[-1])
        return grid.index_copy_(0, self.slots_T, x_TD).view(self.rows, self.length, -1)

    def unpad(self, x_BLD: Tensor) -> Tensor:
        return _Select.apply(x_BLD.flatten(0, 1), self.slots_T)


class _Select(torch.autograd.Function):
    """index_select for rows that are all different, whose gradient needs no slow atomic sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.count = len(x)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        spread = gradient.new_zeros(ctx.count, gradient.shape[1])
        return spread.index_copy_(0, ctx.saved_tensors[0], gradient), None


def ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The ranges with these starts and lengths, one after another."""
    ends = lengths.cumsum()
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1])


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Over nested named tuples."""
    if isinstance(batch, Tensor):
        return function(batch)
    return (
        batch._make(map_tensors(function, x) for x in batch) if hasattr(batch, "_make") else batch
    )


def to_device(batch: Nested, device: torch.device) -> Nested:
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
