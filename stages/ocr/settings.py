from typing import Literal

from pydantic import Field

from stages.settings import Settings


class ReadingSettings(Settings):
    """All that decides how a page is read. Steps that agree on these share their pages."""

    image_size: int = Field(1600, ge=256, le=8192)
    """The long side of a stored page, in pixels. Scans are never enlarged, and a page over
    three times as long as it is wide gets more."""
    regions: Literal["paragraph", "sentence"] = "paragraph"
    """`paragraph` or `sentence`. A table's cell or a form's field is a region either way."""
    text_layer: bool = True
    """Use a PDF's own text where it is sound. If false, every page gets OCR."""
    min_confidence: float = Field(0.75, ge=0, le=1)
    """A line that OCR is less sure of gives no words, and is listed as unread."""


class PageLimits(Settings):
    page_timeout: float = Field(60, gt=0, le=3600)
    """The seconds after which a page is given up."""
    page_memory_gb: float = Field(3, ge=0.5)
    """The memory of the process that reads a page, past which the page is given up."""
