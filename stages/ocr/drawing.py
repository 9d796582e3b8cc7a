"""A page with its boxes and their order drawn on it."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from stages.shards.pages import Layout

WORD, REGION, ORDER, UNREAD = "#00a05090", "#1050e0", "#e0700080", "#e00000"


def draw_page(image: bytes, layout: Layout, notes: Sequence[str] | None = None) -> bytes:
    """A JPEG. Each region is tagged with its note, or else with its number and label."""
    page = Image.open(io.BytesIO(image)).convert("RGB")
    draw, font = ImageDraw.Draw(page, "RGBA"), ImageFont.load_default(max(10, page.height // 110))
    for word in layout["words"]:
        draw.rectangle(word["box"], outline=WORD)
    for box in layout["unread"]:
        draw.rectangle(box, outline=UNREAD, width=2)
    regions = layout["regions"]
    draw.line([(region["box"][0], region["box"][1]) for region in regions], ORDER, 2)
    for number, region in enumerate(regions):
        left, top, right, bottom = region["box"]
        draw.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline=REGION)
        tag = notes[number] if notes else f"{number + 1} {region.get('label', '')}".strip()
        draw.text((left, top), tag, UNREAD, font, "lb", stroke_width=2, stroke_fill="white")
    buffer = io.BytesIO()
    page.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
