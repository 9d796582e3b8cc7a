"""What each region looks like: RoIAlign on a convolutional map of the page."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.ops import roi_align

from stages.models.packing import Packing
from stages.models.precision import active_dtype

BINS = (2, 3)
NORM_GROUPS = 8


class Looks(nn.Module):
    """With no widths, a ResNet-50. Group norm keeps each page independent of its batch."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        norm = partial(nn.GroupNorm, NORM_GROUPS)
        layers: list[nn.Module] = []
        for inputs, outputs in zip([3, *widths], widths, strict=False):
            kernel, stride = (3, 2) if layers else (4, 4)
            convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel % 2, bias=False)
            layers += [convolution, norm(outputs), nn.ReLU(inplace=True)]
        layers = layers or list(resnet50(norm_layer=norm, zero_init_residual=True).children())[:-2]
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.width = (widths[-1] if widths else 2048) * BINS[0] * BINS[1]

    def forward(
        self,
        pixels_BHWC: Tensor,
        boxes_T4: Tensor,
        packing: Packing,
        hidden_T: Tensor | None = None,
    ) -> Tensor:
        """Hidden regions are painted out first, so that no neighbour's field can see them."""
        ink_BHWC = (255 - pixels_BHWC[..., :3]).to(active_dtype(next(self.parameters()))) / 128
        if hidden_T is not None:
            painted_BHW = _covered(packing.pad(boxes_T4 * hidden_T[:, None]), ink_BHWC.shape[1])
            ink_BHWC = ink_BHWC.masked_fill(painted_BHW[..., None], 0)
        map_BCHW = self.layers(ink_BHWC.permute(0, 3, 1, 2))
        rois_T5 = torch.cat([packing.rows_T[:, None], boxes_T4 * map_BCHW.shape[-1]], dim=1)
        pooled = roi_align(map_BCHW.to(rois_T5.dtype), rois_T5, BINS, aligned=True)
        return pooled.flatten(1)


def _covered(boxes_BL4: Tensor, side: int) -> Tensor:
    """The pixels that any box touches."""
    pixels = torch.arange(side, device=boxes_BL4.device)
    starts, stops = (boxes_BL4[..., None] * side).chunk(2, dim=2)
    columns_BLW, rows_BLH = ((pixels + 1 > starts) & (pixels < stops)).float().unbind(2)
    return rows_BLH.mT @ columns_BLW > 0
