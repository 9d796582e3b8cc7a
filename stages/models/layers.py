"""Transformer layers that all methods share. Tokens are dense (B, L, D) or packed (T, D)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.models.packing import Packing

SMALL_ATTENTION = 300 * 300
ABSORBED_COST_SHARE = 0.75


def attend(q_BLD: Tensor, k_BSD: Tensor, v_BSD: Tensor, heads: int, causal: bool = False) -> Tensor:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q_BLD, k_BSD, v_BSD))
    if q.is_cpu and q.dtype == torch.bfloat16 and q.shape[2] * k.shape[2] <= SMALL_ATTENTION:
        # torch's fused kernel is two to six times slower than this in bfloat16 on a CPU.
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        if causal:
            scores += scores.new_full(scores.shape[2:], -torch.inf).triu(1)
        mixed = scores.softmax(-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


def linear(inputs: int, outputs: int, gain: float = 1) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer


class SelfAttention(nn.Module):
    """Causal on packed tokens, whose padding comes last and so needs no mask. Full otherwise."""

    def __init__(self, width: int, heads: int, gain: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = linear(width, 3 * width)
        self.out = linear(width, width, gain)

    def forward(self, x: Tensor, packing: Packing | None) -> Tensor:
        qkv = self.qkv(self.norm(x))
        q, k, v = (packing.pad(qkv) if packing else qkv).chunk(3, -1)
        mixed = attend(q, k, v, self.heads, causal=packing is not None)
        return self.out(packing.unpad(mixed) if packing else mixed)


class CrossAttention(nn.Module):
    """Packed tokens read a memory that the caller has normalised, once for all layers."""

    def __init__(self, width: int, heads: int, gain: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.q = linear(width, width)
        self.kv = linear(width, 2 * width)
        self.out = linear(width, width, gain)

    def forward(self, x_TD: Tensor, packing: Packing, memory_BSD: Tensor) -> Tensor:
        q_TD, (slots, width) = self.q(self.norm(x_TD)), memory_BSD.shape[1:]
        if packing.length * (self.heads * slots + width) < ABSORBED_COST_SHARE * slots * width:
            return self.out(self._absorbed(q_TD, packing, memory_BSD))
        k, v = self.kv(memory_BSD).chunk(2, -1)
        return self.out(packing.unpad(attend(packing.pad(q_TD), k, v, self.heads)))

    def _absorbed(self, q_TD: Tensor, packing: Packing, memory_BSD: Tensor) -> Tensor:
        """The same result, projecting a few tokens rather than a long memory.

        The keys' bias shifts all of a query's scores alike, so the softmax drops it.
        """
        keys_HdD, values_HdD = self.kv.weight.unflatten(0, (2, self.heads, -1))
        q_HTd = q_TD.unflatten(1, (self.heads, -1)).transpose(0, 1) * keys_HdD.shape[1] ** -0.5
        probes_BND = packing.pad((q_HTd @ keys_HdD).transpose(0, 1).flatten(1)).view(
            packing.rows, -1, q_TD.shape[1]
        )
        scores = probes_BND @ memory_BSD.mT
        read_BND = scores.softmax(-1, dtype=scores.dtype) @ memory_BSD
        read_THD = packing.unpad(read_BND.view(packing.rows, packing.length, -1)).unflatten(
            1, (self.heads, -1)
        )
        mixed_TD = (read_THD.transpose(0, 1) @ values_HdD.mT).transpose(0, 1).flatten(1)
        return mixed_TD + self.kv.bias.chunk(2)[1].to(mixed_TD.dtype)


class Block(nn.Module):
    """Pre-norm. Writes to the residual stream start smaller the deeper the stack is."""

    def __init__(
        self, width: int, heads: int, hidden: int, depth: int, cross: bool = False
    ) -> None:
        super().__init__()
        gain = 1 / math.sqrt(2 * depth)
        self.attention = SelfAttention(width, heads, gain)
        self.cross_attention = CrossAttention(width, heads, gain) if cross else None
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), linear(width, hidden), nn.GELU(), linear(hidden, width, gain)
        )

    def forward(
        self, x: Tensor, packing: Packing | None = None, memory_BSD: Tensor | None = None
    ) -> Tensor:
        x = x + self.attention(x, packing)
        if self.cross_attention:
            x = x + self.cross_attention(x, packing, memory_BSD)
        return x + self.mlp(x)


class Pooler(nn.Module):
    """One attention layer whose queries are learned."""

    def __init__(self, inputs: int, width: int, heads: int, queries: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.kv = linear(inputs, 2 * width)
        self.out = linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x_BSD: Tensor) -> Tensor:
        k, v = self.kv(x_BSD).chunk(2, -1)
        # Free queries need no projection: it would be one more learned constant.
        q = self.queries.to(k.dtype).expand(len(k), -1, -1)
        return self.norm(self.out(attend(q, k, v, self.heads)))


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost layers that a model stacks, ours or a library's."""
    blocks = []
    for child in model.children():
        stacked = (
            isinstance(child, nn.ModuleList | nn.Sequential) and len({type(x) for x in child}) == 1
        )
        blocks += list(child.children()) if stacked else repeated_blocks(child)
    return blocks
