"""Blurs boxes, such as those around faces."""

import json
import math

import numpy as np
from PIL import Image, ImageFilter

from stages.errors import Rejected
from stages.images.decode import Pixels, Size

MARGIN = 0.1


def parse_boxes(cell: object) -> list[list[float]]:
    """A row whose boxes make no sense is rejected, since storing it would show what they hide."""
    try:
        boxes = np.array(json.loads(cell or "[]") if isinstance(cell, str) else cell or [], float)
        if boxes.size and boxes.shape[-1] != 4:
            raise ValueError("a box needs four numbers")
        boxes = boxes.reshape(-1, 4)
        if not ((boxes > -1) & (boxes < 2)).all() or (boxes[:, :2] > boxes[:, 2:]).any():
            raise ValueError("a box is [x0, y0, x1, y1], from 0 to 1")
    except (ValueError, TypeError) as error:
        raise Rejected("bad_boxes", error) from None
    return boxes.tolist()


def blur(pixels: Pixels, boxes: list[list[float]], original: Size) -> Pixels:
    """The boxes are fractions of the original, of which `pixels` may be the central square."""
    image = Image.fromarray(pixels[..., :3])
    scale = max(image.width / original.width, image.height / original.height)
    extent = np.array(original * 2) * scale
    cut = (extent - image.size * 2) / 2
    for box in boxes:
        x0, y0, x1, y1 = np.array(box) * extent - cut
        side = max(x1 - x0, y1 - y0)
        spare = MARGIN * side
        left, top = max(0, math.floor(x0 - spare)), max(0, math.floor(y0 - spare))
        right, bottom = (
            min(image.width, math.ceil(x1 + spare)),
            min(image.height, math.ceil(y1 + spare)),
        )
        if left < right and top < bottom:
            region = image.crop((left, top, right, bottom))
            image.paste(
                region.filter(ImageFilter.GaussianBlur(max(2, float(side) / 6))), (left, top)
            )
    return np.asarray(image.convert("RGBX"))
