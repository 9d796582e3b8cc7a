"""Image encoders, from uint8 pixels to a grid of tokens."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from stages.models.batch_norm import GroupBatchNorm
from stages.models.layers import Block, linear
from stages.models.precision import active_dtype


def centred(images_BHWC: Tensor, dtype: torch.dtype) -> Tensor:
    """Roughly zero mean and unit variance. Both steps are exact in bfloat16."""
    return images_BHWC[..., :3].to(dtype).sub_(128).div_(64)


class ConvTower(nn.Module):
    """Each width halves the resolution. On little data it learns far sooner than a ViT."""

    def __init__(self, image_size: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.width = widths[-1]
        layers = [*_convolution(3, widths[0], 4, 2), *_convolution(widths[0], widths[0], 3, 1)]
        for inputs, outputs in pairwise(widths):
            layers += [*_convolution(inputs, outputs, 3, 2), *_convolution(outputs, outputs, 3, 1)]
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        side = -(-(image_size // 2) // 2 ** (len(widths) - 1))  # Only the first layer rounds down.
        self.positions = nn.Parameter(0.02 * torch.randn(side * side, self.width))
        self.norm = nn.LayerNorm(self.width)

    def forward(self, images_BHWC: Tensor, groups: Sequence[int]) -> Tensor:
        parts = (
            centred(images_BHWC, active_dtype(self.positions))
            .permute(0, 3, 1, 2)
            .split(list(groups))
        )
        grid_BHWD = torch.cat([self.layers(part).permute(0, 2, 3, 1) for part in parts])
        return self.norm(grid_BHWD.flatten(1, 2) + self.positions)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
    return [convolution, GroupBatchNorm(outputs), nn.ReLU(inplace=True)]


class VisionTransformer(nn.Module):
    def __init__(
        self, image_size: int, patch: int, width: int, heads: int, hidden: int, layers: int
    ) -> None:
        super().__init__()
        self.width, self.patch = width, patch
        self.embed = linear(3 * patch * patch, width)
        self.positions = nn.Parameter(0.2 * torch.randn((image_size // patch) ** 2, width))
        self.blocks = nn.Sequential(*(Block(width, heads, hidden, layers) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, images_BHWC: Tensor, groups: Sequence[int]) -> Tensor:
        grid = centred(images_BHWC, active_dtype(self.positions))
        patches = grid.unfold(1, self.patch, self.patch).unfold(2, self.patch, self.patch)
        flat = patches.permute(0, 1, 2, 4, 5, 3).flatten(3).flatten(1, 2)
        tokens = self.embed(flat) + self.positions
        return self.norm(self.blocks(tokens))
