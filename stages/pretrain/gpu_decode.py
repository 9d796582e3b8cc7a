"""Decodes and resizes JPEGs on the device, for machines with few cores to a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from stages.images.canvas import canvas_side
from stages.models.method import Samples
from stages.pretrain.loader import Choice, Loader


def decode_on(
    device: torch.device, loader: Loader, choice: Choice, files: Sequence[bytes]
) -> list[Samples]:
    """The loader's own views, up to rounding. A batch with any other file goes to the CPU."""
    try:
        encoded = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]
        images = decode_jpeg(encoded, ImageReadMode.RGB, device)
    except (RuntimeError, ValueError):
        return loader.divide(choice, *loader.pixels(choice))
    size, side = loader.image_size, canvas_side(loader.image_size)
    views = []
    for image, (top, left), mirrored in zip(images, choice.corners, choice.mirrored, strict=True):
        canvas = F.interpolate(
            _central_square(image)[None].float(), side, mode="bicubic", antialias=True
        )
        view = canvas[0, :, top : top + size, left : left + size]
        views.append(view.flip(2) if mirrored else view)
    pixels = torch.stack(views).round_().clamp_(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
    return loader.divide(choice, pixels, torch.ones(len(files), dtype=torch.bool))


def _central_square(image_CHW: Tensor) -> Tensor:
    height, width = image_CHW.shape[1:]
    side = min(height, width)
    return image_CHW.narrow(1, (height - side) // 2, side).narrow(2, (width - side) // 2, side)
