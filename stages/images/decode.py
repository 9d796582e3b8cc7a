"""Any common image file to upright 8-bit pixels, decoding no more of it than is needed."""

import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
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
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stages.errors import Rejected
from stages.images import jpeg
from stages.images.rare import open_rare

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
    faithful_format: str
    """The file's format if, read by any program, it gives just these RGB pixels. Else empty."""


class Filters(NamedTuple):
    shrink: str
    enlarge: str
    squash: bool = False
    """Fit the whole picture into a square target, rather than cut one from its centre."""


def decode(data: bytes, size_for: Callable[[Size], Size], smooth: Filters) -> Decoded:
    """Resizes to `size_for(original)`, cropping the centre if that is a square.

    `size_for` is called before any pixel is decoded, and may raise Rejected. It must treat
    width and height alike, since JPEGs are turned upright last, when they are small.
    """
    if data.startswith(jpeg.SIGNATURE):
        try:
            return _decode_jpeg(data, size_for, smooth)
        except (ValueError, KeyError):
            pass  # Pillow reads CMYK and tolerates small flaws, but still refuses a cut-off file.
    pixels, faithful = _decode_with_pillow(data, size_for)
    original = Size(pixels.shape[1], pixels.shape[0])
    target = size_for(original)
    return Decoded(
        _resize(pixels, original, target, smooth), original, faithful * (target == original)
    )


def _decode_jpeg(data: bytes, size_for: Callable[[Size], Size], smooth: Filters) -> Decoded:
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    if colours not in ("YCbCr", "Gray"):
        raise ValueError(colours)
    original = Size(width, height)
    target = size_for(original)
    # Only powers of two make libjpeg faster.
    spare = min(width / target.width, height / target.height)
    factor = next((factor for factor in (8, 4, 2) if spare >= factor), 1)
    least = {"min_width": math.ceil(width / factor), "min_height": math.ceil(height / factor)}
    needed = jpeg.without_last_refinement(data) if factor >= 4 else data
    shrinking = spare >= 1.2  # Then smoothing the colours beforehand is wasted.
    pixels = simplejpeg.decode_jpeg(needed, "RGBX", fastupsample=shrinking, strict=True, **least)
    pixels = _resize(pixels, (width / factor, height / factor), target, smooth)
    faithful = colours == "YCbCr" and target == original
    if turn := _TO_UPRIGHT.get(orientation := jpeg.orientation(data)):
        pixels = np.ascontiguousarray(turn(pixels))
        original = Size(height, width) if orientation >= 5 else original
    return Decoded(pixels, original, "jpg" if faithful and not turn else "")


def _decode_with_pillow(data: bytes, size_for: Callable[[Size], Size]) -> tuple[Pixels, str]:
    _register_heif()
    if not data:
        raise Rejected("not_an_image", "the file is empty")
    with naming_faults():
        image = _open(data, size_for)
        size_for(Size(*image.size))
        return pixels_of(image)


def pixels_of(image: Image.Image) -> tuple[Pixels, str]:
    """The current frame, with its format if that is faithful."""
    image.load()
    upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    flat = _flatten(image if upright else ImageOps.exif_transpose(image))
    pixels = np.frombuffer(flat.tobytes("raw", "RGBX"), np.uint8)
    return pixels.reshape(flat.height, flat.width, 4), str(image.format).lower() * (flat is image)


@contextmanager
def naming_faults() -> Iterator[None]:
    """Turns whatever Pillow raises into a rejection."""
    try:
        yield
    except Rejected:
        raise
    except UnidentifiedImageError:
        raise Rejected("not_an_image") from None
    except Image.DecompressionBombError as error:
        raise Rejected("too_many_pixels", error) from None
    except Exception as error:  # Each decoder fails in its own way.
        cut_off = "truncated" in str(error).lower()
        raise Rejected("truncated" if cut_off else "undecodable", error) from None


def _open(data: bytes, size_for: Callable[[Size], Size]) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if image := open_rare(data, lambda *size: size_for(Size(*size))):
            return image
        raise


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


def _resize(pixels: Pixels, extent: tuple[float, float], target: Size, smooth: Filters) -> Pixels:
    """`extent` is the picture's exact size, which a scaled decode has rounded up."""
    height, width, _ = pixels.shape
    if target == (width, height):
        return pixels
    options = _options(extent, target, smooth)
    resized = ImageData(*target, PixelType.U8x4)
    _resizer(threading.get_ident()).resize(
        ImageData(width, height, PixelType.U8x4, pixels.tobytes()), resized, options
    )
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(target.height, target.width, 4)


@lru_cache(4096)
def _options(extent: tuple[float, float], target: Size, smooth: Filters) -> ResizeOptions:
    crop_width, crop_height = extent
    if target.width == target.height and not smooth.squash:
        crop_width = crop_height = min(extent)
    box = CropBox(
        (extent[0] - crop_width) / 2, (extent[1] - crop_height) / 2, crop_width, crop_height
    )
    name = smooth.enlarge if target.width > crop_width else smooth.shrink
    algorithm = (
        ResizeAlg.nearest() if name == "nearest" else ResizeAlg.convolution(FilterType[name])
    )
    return ResizeOptions(algorithm, False, box)


@lru_cache(256)
def _resizer(thread: int) -> Resizer:
    """It keeps its working memory between images, and so cannot be shared by threads."""
    return Resizer()


@cache
def _register_heif() -> None:
    import pi_heif

    pi_heif.register_heif_opener()
    Image.init()
