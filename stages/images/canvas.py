"""What a model sees of an image: a square cut from a slightly larger square, its canvas."""

import numpy as np
from numpy.typing import NDArray

from stages.images.decode import Filters, Size, decode


def canvas_side(image_size: int) -> int:
    return image_size + 2 * (image_size // 16)  # CoCa crops 288 pixels from 324.


def to_canvas(data: bytes, image_size: int) -> NDArray[np.uint8]:
    """The image's central square, as side x side x RGBX."""
    side = canvas_side(image_size)
    return decode(data, lambda _: Size(side, side), Filters("catmull_rom", "catmull_rom")).pixels


def central_view(data: bytes, image_size: int) -> NDArray[np.uint8]:
    """The RGB view that evaluation uses."""
    start = (canvas_side(image_size) - image_size) // 2
    return to_canvas(data, image_size)[start : start + image_size, start : start + image_size, :3]


def squeezed(data: bytes, side: int) -> NDArray[np.uint8]:
    """A whole page, as side x side x RGBX."""
    import cv2

    def halfway(size: Size) -> Size:
        scale = min(1, side / min(size))
        return Size(*(round(own * scale) for own in size))

    pixels = decode(data, halfway, Filters("bilinear", "bilinear")).pixels
    return np.asarray(cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA))
