"""From a source file to the image that is stored: upright, RGB, resized and without tags."""

import io
from functools import partial
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from stages.errors import Rejected
from stages.images import jpeg
from stages.images.blur import blur, parse_boxes
from stages.images.decode import Filters, Pixels, Size, decode
from stages.images.settings import PixelSettings

DEFAULT_QUALITY = 95
LONGEST_SIDE = {"jpg": 65_500, "png": 65_500, "webp": 16_383}


class Converted(NamedTuple):
    data: bytes
    size: Size
    original: Size


def convert(
    data: bytes, settings: PixelSettings, boxes: object = None, keep_tags: bool = False
) -> Converted:
    """Blurs the `boxes`. With `keep_tags`, a file that needs no other change keeps them too."""
    hidden = parse_boxes(boxes) if boxes else []
    if not hidden and (unchanged := _size_if_unchanged(data, settings)):
        return Converted(data, unchanged, unchanged)
    filters = Filters(settings.shrink_filter, settings.enlarge_filter)
    pixels, original, faithful_format = decode(data, partial(_target_size, settings), filters)
    if hidden:
        pixels = blur(pixels, hidden, original)
    if settings.resize_mode == "border" and _scale(settings, original) is not None:
        pixels = _pad(pixels, settings.image_size)
    size = Size(pixels.shape[1], pixels.shape[0])
    if keep_tags and faithful_format == settings.encode_format and size == original and not hidden:
        return Converted(data, size, original)
    return Converted(_encode(pixels, settings), size, original)


def _size_if_unchanged(data: bytes, settings: PixelSettings) -> Size | None:
    """Of a whole, tag-free JPEG that can be stored as it is."""
    is_a_jpeg = data.startswith(jpeg.SIGNATURE)
    if not is_a_jpeg or settings.encode_format != "jpg" or settings.encode_quality:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        size = Size(width, height)
        is_padded = settings.resize_mode == "border" and _scale(settings, size) and width != height
        if colours != "YCbCr" or is_padded or _target_size(settings, size) != size:
            return None
        if not jpeg.holds_only_the_picture(data):
            return None
        # The smallest decode still reads every byte, and so finds the same damage.
        simplejpeg.decode_jpeg(data, "GRAY", min_width=1, min_height=1, strict=True)
    except (ValueError, KeyError, ZeroDivisionError):
        return None
    return size


def _encode(pixels: Pixels, settings: PixelSettings) -> bytes:
    quality = settings.encode_quality or DEFAULT_QUALITY
    if settings.encode_format == "jpg":
        # Halving the colour resolution shows in thumbnails, and saves little there.
        colour = "444" if max(pixels.shape) <= 128 else "420"
        return simplejpeg.encode_jpeg(pixels, quality, "RGBX", colour, fastdct=False)
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., :3]).save(buffer, settings.encode_format, quality=quality)
    return buffer.getvalue()


def _scale(settings: PixelSettings, original: Size) -> float | None:
    """None if the image is to be left as it is."""
    mode, only_if_bigger = settings.resize_mode, settings.resize_only_if_bigger
    if only_if_bigger is None:
        only_if_bigger = mode.startswith("keep_ratio")
    side = min(original) if mode in ("keep_ratio", "center_crop") else max(original)
    if mode == "no" or (only_if_bigger and side <= settings.image_size):
        return None
    return settings.image_size / side


def _target_size(settings: PixelSettings, original: Size) -> Size:
    scale = _scale(settings, original) if min(original) else None
    if scale is None:
        target = original
    elif settings.resize_mode == "center_crop":
        target = Size(settings.image_size, settings.image_size)
    else:
        target = Size(*(max(1, round(side * scale)) for side in original))
    largest = max(original.width * original.height, target.width * target.height)
    if largest > settings.max_pixels or max(target) > LONGEST_SIDE[settings.encode_format]:
        raise Rejected("too_many_pixels", f"{original.width} x {original.height}")
    return target


def _pad(pixels: Pixels, side: int) -> Pixels:
    height, width, _ = pixels.shape
    square = np.full((side, side, 4), 255, np.uint8)
    top, left = (side - height) // 2, (side - width) // 2
    square[top : top + height, left : left + width] = pixels
    return square
