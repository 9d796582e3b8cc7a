from typing import Literal

from pydantic import Field

from stages.settings import Settings


class PixelSettings(Settings):
    """All that decides a stored image. Steps that agree on these share their images."""

    image_size: int = Field(256, ge=8, le=8192)
    """The side, in pixels, that `resize_mode` aims for."""
    resize_mode: Literal["keep_ratio", "keep_ratio_largest", "center_crop", "border", "no"] = (
        "keep_ratio"
    )
    """`keep_ratio` scales the short side and `center_crop` then cuts a square;
    `keep_ratio_largest` scales the long side and `border` then pads a square with white."""
    resize_only_if_bigger: bool | None = None
    """Leave smaller images as they are. By default only the two square modes enlarge."""
    encode_quality: int | None = Field(None, ge=1, le=100)
    """By default 95, and a JPEG that needs no change keeps its bytes."""
    max_pixels: int = Field(100_000_000, ge=1, le=170_000_000)
    """Larger images are rejected before they are decoded."""
