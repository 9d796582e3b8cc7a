import io

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from stages.errors import Rejected
from stages.images import jpeg
from stages.images.convert import convert
from stages.images.rare import open_rare
from stages.images.settings import PixelSettings
from tests.helpers import encoded, picture


def stored(data, **settings):
    return Image.open(io.BytesIO(convert(data, PixelSettings(**settings)).data))


def gradient(width=120, height=80):
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.stack([x, y, 0 * x + 90], -1).astype("uint8"))


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_out_upright(orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(gradient(), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    result = stored(data, image_size=40)
    assert convert(data, PixelSettings()).original == upright.size
    assert result.size == (upright.width // 2, upright.height // 2)
    assert difference(result, upright.resize(result.size)) < 4


@pytest.mark.parametrize("image_size", [32, 256])
def test_no_location_survives(image_size):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "SECRET"
    plain = encoded(gradient(), "JPEG")
    tagged = [
        encoded(gradient(), "JPEG", **tag)
        for tag in ({"exif": exif}, {"xmp": b"SECRET"}, {"comment": "SECRET"})
    ]
    for data in [*tagged, plain + tagged[0]]:
        assert b"SECRET" in data
        assert b"SECRET" not in convert(data, PixelSettings(image_size=image_size)).data


def test_a_jpeg_that_needs_no_change_keeps_its_bytes():
    data = encoded(gradient(), "JPEG")
    assert convert(data, PixelSettings()).data == data
    assert len(convert(data, PixelSettings(encode_quality=10)).data) < len(data)


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.new("I;16", (9, 9), 0x4000), "PNG", (64, 64, 64)),
        (Image.new("L", (9, 9), 64), "JPEG", (64, 64, 64)),
        (Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (9, 9), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("RGB", (9, 9), (0, 0, 255)).quantize(), "GIF", (0, 0, 255)),
        (Image.new("1", (9, 9), 1), "TIFF", (255, 255, 255)),
        (Image.new("RGB", (16, 16), (0, 128, 0)), "AVIF", (0, 128, 0)),
    ],
)
def test_every_mode_becomes_rgb(image, format, expected):
    result = stored(encoded(image, format))
    assert result.mode == "RGB"
    assert difference(result, expected) < 3


@pytest.mark.parametrize(
    ("mode", "large", "small"),
    [
        ("keep_ratio", (128, 64), (40, 20)),
        ("keep_ratio_largest", (64, 32), (40, 20)),
        ("center_crop", (64, 64), (64, 64)),
        ("border", (64, 64), (64, 64)),
        ("no", (602, 301), (40, 20)),
    ],
)
def test_resize_modes(mode, large, small):
    for size, expected in (((602, 301), large), ((40, 20), small)):
        assert (
            stored(encoded(gradient(*size), "JPEG"), image_size=64, resize_mode=mode).size
            == expected
        )


def test_the_square_modes_crop_the_centre_or_pad_with_white():
    source = gradient(600, 300)
    cropped = stored(encoded(source, "JPEG"), image_size=64, resize_mode="center_crop")
    assert difference(cropped, ImageOps.fit(source, (64, 64))) < 2
    padded = stored(encoded(source, "JPEG"), image_size=64, resize_mode="border")
    assert difference(padded, ImageOps.pad(source, (64, 64), color="white")) < 2


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not_an_image"),
        (b"<html>Not found</html>", "not_an_image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not_an_image"),
        (picture(format="JPEG")[:-150], "truncated"),
        (picture(format="JPEG", progressive=True)[:-150], "truncated"),
        (picture()[:-500], "truncated"),
        (picture(size=(101, 100)), "too_many_pixels"),
        (picture(size=(101, 100), format="JPEG"), "too_many_pixels"),
    ],
    ids=range(8),
)
def test_unusable_files_are_rejected_with_a_reason(data, reason):
    with pytest.raises(Rejected) as raised:
        convert(data, PixelSettings(max_pixels=10_000))
    assert raised.value.reason == reason


def test_a_tiff_of_doubles():
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.asarray(gradient()).transpose(2, 0, 1) / 255, photometric="rgb")
    assert difference(stored(buffer.getvalue()), gradient()) < 2


def test_the_second_avif_decoder_gives_the_picture():
    data = encoded(gradient(), "AVIF")
    assert difference(open_rare(data, lambda *size: None), gradient()) < 4


def test_a_large_progressive_jpeg_loses_nothing_visible():
    plain, progressive = (
        picture(size=(512, 512), format="JPEG", progressive=p) for p in (False, True)
    )
    assert len(jpeg.without_last_refinement(progressive)) < len(progressive)
    assert jpeg.without_last_refinement(plain) == plain
    assert difference(stored(progressive, image_size=64), stored(plain, image_size=64)) < 1
