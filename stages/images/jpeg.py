"""What a JPEG's header says, read without decoding it."""

from collections.abc import Iterator
from contextlib import suppress

from PIL import ExifTags, Image

SIGNATURE = b"\xff\xd8\xff"
START_OF_SCAN, END_OF_IMAGE = 0xDA, b"\xff\xd9"
EXIF_SEGMENT, PROGRESSIVE = 0xE1, 0xC2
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
        if tags := exif(data):
            return int(tags.get(ExifTags.Base.Orientation, 1))
    return 1


def holds_only_the_picture(data: bytes) -> bool:
    """True if there are no tags, comments or trailing files, any of which could tell a location."""
    end = 0
    for marker, _, end in _segments(data):  # noqa: B007
        if marker not in PICTURE_SEGMENTS:
            return False
    return data.find(END_OF_IMAGE, end) == len(data) - len(END_OF_IMAGE)


def without_last_refinement(data: bytes) -> bytes:
    """Drops a whole progressive file's last scan, if it only adds the last bit of fine detail.

    That is a third of the work of decoding, and cannot be seen at a quarter of the size.
    """
    if data.endswith(END_OF_IMAGE) and any(
        marker == PROGRESSIVE for marker, _, _ in _segments(data)
    ):
        scan = data.rfind(bytes([0xFF, START_OF_SCAN]))
        header = data[scan + 4 : scan + 10]
        if len(header) == 6 and header[0] == 1 and header[3] > 0 and header[5] == 0x10:
            return data[:scan] + END_OF_IMAGE
    return data


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the picture's own bytes."""
    position, marker = 2, 0
    while marker != START_OF_SCAN and position + 4 <= len(data):
        marker = data[position + 1]
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        yield marker, position + 4, end
        position = end
