"""Two streams, of text and of looks, that read each other through gated cross-attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.models.layers import linear
from stages.models.packing import Packing
from stages.models.udoc.regions import FILLER, Batch

WAVES, RELATIONS, RELATION_WIDTH = 5, 8, 32
FINEST_DISTANCE = 0.01


class Encoder(nn.Module):
    def __init__(
        self, text_inputs: int, look_inputs: int, width: int, heads: int, layers: int
    ) -> None:
        super().__init__()
        self.heads = heads
        self.text_in, self.look_in = linear(text_inputs, width), linear(look_inputs, width)
        self.box_in = linear(8 + 8 * WAVES, width)
        self.kinds = nn.Parameter(0.5 * torch.randn(2, 4, width))
        self.masked = nn.Parameter(0.5 * torch.randn(2, width))
        self.norm = nn.LayerNorm(width)
        self.relate = nn.Sequential(
            linear(RELATIONS, RELATION_WIDTH), nn.GELU(), linear(RELATION_WIDTH, heads * layers)
        )
        self.layers = nn.ModuleList(GatedLayer(width, heads) for _ in range(layers))

    def forward(
        self, batch: Batch, looks_TD: Tensor, masked_2T: Tensor, dropout: float = 0
    ) -> tuple[Tensor, Tensor]:
        """`masked_2T` says which tokens' texts, and which tokens' looks, are withheld."""
        contents = torch.stack([self.text_in(batch.texts_TD), self.look_in(looks_TD)])
        contents = torch.where(masked_2T[..., None], self.masked[:, None], contents)
        places = self.box_in(_described(batch.boxes_T4)) + self.kinds[:, batch.kinds_T]
        text_TD, look_TD = F.dropout(self.norm(contents + places), dropout)
        for layer, bias_BHLL in zip(self.layers, self._biases(batch), strict=True):
            text_TD, look_TD = layer(text_TD, look_TD, batch.packing, bias_BHLL, dropout)
        return text_TD, look_TD

    def _biases(self, batch: Batch) -> tuple[Tensor, ...]:
        """For each layer: a learned function of where two regions lie. It also hides padding."""
        boxes_BL4 = batch.packing.pad(batch.boxes_T4)
        own, other = boxes_BL4[:, :, None], boxes_BL4[:, None]
        offsets = torch.cat([other - own, other - own.roll(2, -1)], dim=-1)
        biases = 2 * self.relate(torch.asinh(offsets / FINEST_DISTANCE) / 2).permute(0, 3, 1, 2)
        absent_BL = batch.packing.pad(batch.kinds_T[:, None])[..., 0] == FILLER
        return biases.masked_fill(absent_BL[:, None, None], -torch.inf).split(self.heads, dim=1)


def _described(boxes_T4: Tensor) -> Tensor:
    sizes_T2 = boxes_T4[:, 2:] - boxes_T4[:, :2]
    frequencies = torch.pi * 2.0 ** torch.arange(WAVES, device=boxes_T4.device)
    angles = (boxes_T4[..., None] * frequencies).flatten(1)
    plain = [4 * boxes_T4 - 2, 4 * sizes_T2, 2 * (sizes_T2 + 1e-3).log() + 6]
    return torch.cat([*plain, angles.sin() / 2, angles.cos() / 2], dim=1)


class GatedLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.text, self.look = _CrossAttention(width, heads), _CrossAttention(width, heads)
        self.gate = nn.Sequential(
            linear(2 * width, width // 4), nn.GELU(), linear(width // 4, 2), nn.Sigmoid()
        )

    def forward(
        self, text_TD: Tensor, look_TD: Tensor, packing: Packing, bias_BHLL: Tensor, dropout: float
    ) -> tuple[Tensor, Tensor]:
        text_TD, look_TD = (
            self.text(text_TD, look_TD, packing, bias_BHLL, dropout),
            self.look(look_TD, text_TD, packing, bias_BHLL, dropout),
        )
        gates_T2 = self.gate(torch.cat([text_TD, look_TD], dim=1))
        return text_TD * (1 + gates_T2[:, :1]), look_TD * (1 + gates_T2[:, 1:])


class _CrossAttention(nn.Module):
    """One stream attends to the other. Norms come after each sum, as in BERT."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.kv = linear(width, width, 0.3), linear(width, 2 * width, 0.7)
        self.out = linear(width, width, 0.5)
        self.mlp = nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width, 0.5))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(
        self, x_TD: Tensor, other_TD: Tensor, packing: Packing, bias_BHLL: Tensor, dropout: float
    ) -> Tensor:
        qkv_BLD = packing.pad(torch.cat([self.q(x_TD), self.kv(other_TD)], dim=1))
        q, k, v = qkv_BLD.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed_BLD = F.scaled_dot_product_attention(q, k, v, bias_BHLL).transpose(1, 2).flatten(2)
        x_TD = self.attention_norm(x_TD + F.dropout(self.out(packing.unpad(mixed_BLD)), dropout))
        return self.mlp_norm(x_TD + F.dropout(self.mlp(x_TD), dropout))
