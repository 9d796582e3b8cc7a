"""What a JPEG's header says, read without decoding it."""

from collections.abc import Iterator
from contextlib import suppress

from PIL import ExifTags, Image

SIGNATURE = b"\xff\xd8\xff"
START_OF_SCAN, END_OF_IMAGE = 0xDA, b"\xff\xd9"
EXIF_SEGMENT = 0xE1
# Frame headers, Huffman and quantisation tables, the restart interval, the scan header and JFIF.
PICTURE_SEGMENTS = {0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, START_OF_SCAN, 0xE0}


def exif(data: bytes) -> Image.Exif | None:
    for marker, start, end in _segments(data):
        if marker == EXIF_SEGMENT and data.startswith(b"Exif\0\0", start):
            tags = Image.Exif()
            with suppress(Exception):  # Damaged tags fail in many ways; the picture is still good.
                tags.load(data[start:end])
                return tags
    return None


def orientation(data: bytes) -> int:
    with suppress(Exception):
        return int((exif(data) or {}).get(ExifTags.Base.Orientation, 1))
    return 1


def holds_only_the_picture(data: bytes) -> bool:
    """True if there are no tags, comments or trailing files, any of which could tell a location."""
    end = 0
    for marker, _, end in _segments(data):  # noqa: B007
        if marker not in PICTURE_SEGMENTS:
            return False
    return data.find(END_OF_IMAGE, end) == len(data) - len(END_OF_IMAGE)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the picture's own bytes."""
    position, marker = 2, 0
    while marker != START_OF_SCAN and position + 4 <= len(data):
        marker = data[position + 1]
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        yield marker, position + 4, end
        position = end
