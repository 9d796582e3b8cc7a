"""A contact sheet: images in a grid, each above a few lines of text."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from importlib.metadata import distribution

from PIL import Image, ImageDraw, ImageFont, ImageOps

SHEET_SAMPLES = 24
COLUMNS, SIDE, MARGIN, LINE_HEIGHT, LINE_CHARACTERS, LINES_PER_TEXT = 6, 176, 12, 15, 27, 3
INKS = ("#111111", "#777777")


def contact_sheet(images: Iterable[bytes], texts: Sequence[Sequence[str]]) -> bytes:
    """A PNG. An image's first text is black and the others grey."""
    wrapped = [
        [
            (line, INKS[min(number, 1)])
            for number, text in enumerate(own)
            for line in textwrap.wrap(text[:200], LINE_CHARACTERS, max_lines=LINES_PER_TEXT)
        ]
        for own in texts
    ]
    cell = (SIDE + MARGIN, SIDE + MARGIN + 4 + LINE_HEIGHT * max(map(len, wrapped)))
    columns, rows = min(COLUMNS, len(texts)), -(-len(texts) // COLUMNS)
    sheet = Image.new("RGB", (MARGIN + columns * cell[0], MARGIN + rows * cell[1]), "white")
    draw, font = ImageDraw.Draw(sheet), _font()
    for number, (data, lines) in enumerate(zip(images, wrapped, strict=True)):
        x, y = MARGIN + number % COLUMNS * cell[0], MARGIN + number // COLUMNS * cell[1]
        image = Image.open(io.BytesIO(data))
        size = (max(image.width, image.height // 16), max(image.height, image.width // 16))
        sheet.paste(ImageOps.pad(image.resize(size), (SIDE, SIDE), color="#f2f2f2"), (x, y))
        for row, (line, ink) in enumerate(lines):
            draw.text((x, y + SIDE + 4 + row * LINE_HEIGHT), line, fill=ink, font=font)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _font() -> ImageFont.FreeTypeFont:
    # Pillow's own font has little beyond ASCII. Matplotlib's is found without its slow import.
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), 12)
