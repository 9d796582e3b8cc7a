"""Any common image file to upright 8-bit pixels, decoding no more of it than is needed."""

import io
import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import simplejpeg
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from stages.errors import Rejected
from stages.images import jpeg

Pixels = NDArray[np.uint8]
"""Height x width x RGBX. The unused fourth channel lets the resizer use whole SIMD lanes."""

# Named, because Pillow would also hand a PostScript file to an interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "ICO", "JPEG2000", "PPM")
_TO_UPRIGHT: dict[int, Callable[[Pixels], Pixels]] = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}


class Size(NamedTuple):
    width: int
    height: int


class Decoded(NamedTuple):
    pixels: Pixels
    original: Size
    """Upright."""
    plain_jpeg: bool
    """The file is a sound colour JPEG of the same size as the pixels."""


def decode(data: bytes, size_for: Callable[[Size], Size], smooth: str = "lanczos3") -> Decoded:
    """Resizes to `size_for(original)`, cropping the centre if that is a square.

    `size_for` is called before any pixel is decoded, and may raise Rejected. It must treat
    width and height alike, since JPEGs are turned upright last, when they are small.
    """
    if data.startswith(jpeg.SIGNATURE):
        try:
            return _decode_jpeg(data, size_for, smooth)
        except (ValueError, KeyError):
            pass  # Pillow reads CMYK and tolerates small flaws, but still refuses a cut-off file.
    pixels = _decode_with_pillow(data, size_for)
    original = Size(pixels.shape[1], pixels.shape[0])
    return Decoded(_resize(pixels, original, size_for(original), smooth), original, False)


def _decode_jpeg(data: bytes, size_for: Callable[[Size], Size], smooth: str) -> Decoded:
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    if colours not in ("YCbCr", "Gray"):
        raise ValueError(colours)
    original = Size(width, height)
    target = size_for(original)
    # Only powers of two make libjpeg faster.
    spare = min(width / target.width, height / target.height)
    factor = next((factor for factor in (8, 4, 2) if spare >= factor), 1)
    least = {"min_width": math.ceil(width / factor), "min_height": math.ceil(height / factor)}
    pixels = simplejpeg.decode_jpeg(data, "RGBX", strict=True, **least)
    pixels = _resize(pixels, (width / factor, height / factor), target, smooth)
    plain = colours == "YCbCr" and target == original
    if turn := _TO_UPRIGHT.get(orientation := jpeg.orientation(data)):
        pixels = np.ascontiguousarray(turn(pixels))
        original = Size(height, width) if orientation >= 5 else original
    return Decoded(pixels, original, plain)


def _decode_with_pillow(data: bytes, size_for: Callable[[Size], Size]) -> Pixels:
    _register_heif()
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            size_for(Size(*image.size))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            flat = _flatten(image)
    except Rejected:
        raise
    except UnidentifiedImageError:
        raise Rejected("not_an_image", "" if data else "the file is empty") from None
    except Image.DecompressionBombError as error:
        raise Rejected("too_many_pixels", error) from None
    except Exception as error:  # Each decoder fails in its own way.
        cut_off = "truncated" in str(error).lower()
        raise Rejected("truncated" if cut_off else "undecodable", error) from None
    return np.frombuffer(flat.tobytes("raw", "RGBX"), np.uint8).reshape(flat.height, flat.width, 4)


def _flatten(image: Image.Image) -> Image.Image:
    """8-bit RGB, on white where the image is transparent."""
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        values = np.asarray(image)
        top = 65535 if image.mode.startswith("I;16") else max(float(values.max()), 1)
        image = Image.fromarray((values.clip(0) * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resize(pixels: Pixels, extent: tuple[float, float], target: Size, smooth: str) -> Pixels:
    """`extent` is the picture's exact size, which a scaled decode has rounded up."""
    height, width, _ = pixels.shape
    if target == (width, height):
        return pixels
    crop_width, crop_height = extent
    if target.width == target.height:
        crop_width = crop_height = min(extent)
    box = CropBox(
        (extent[0] - crop_width) / 2, (extent[1] - crop_height) / 2, crop_width, crop_height
    )
    options = ResizeOptions(ResizeAlg.convolution(FilterType[smooth]), False, box)
    resized = ImageData(*target, PixelType.U8x4)
    Resizer().resize(ImageData(width, height, PixelType.U8x4, pixels.tobytes()), resized, options)
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(target.height, target.width, 4)


@cache
def _register_heif() -> None:
    import pi_heif

    pi_heif.register_heif_opener()
    Image.init()
