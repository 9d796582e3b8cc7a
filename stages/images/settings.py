from typing import Literal

from pydantic import Field

from stages.settings import Settings

Filter = Literal["lanczos3", "catmull_rom", "bilinear", "nearest"]


class PixelSettings(Settings):
    """All that decides a stored image. Steps that agree on these share their images."""

    image_size: int = Field(256, ge=1, le=8192)
    """The side, in pixels, that `resize_mode` aims for."""
    resize_mode: Literal["keep_ratio", "keep_ratio_largest", "center_crop", "border", "no"] = (
        "keep_ratio"
    )
    """`keep_ratio` scales the short side and `center_crop` then cuts a square;
    `keep_ratio_largest` scales the long side and `border` then pads a square with white."""
    resize_only_if_bigger: bool | None = None
    """Leave smaller images as they are. By default only the two square modes enlarge."""
    shrink_filter: Filter = "catmull_rom"
    """`lanczos3` (a little sharper, at twice the cost), `catmull_rom` (bicubic), `bilinear`
    or `nearest`."""
    enlarge_filter: Filter = "lanczos3"
    """The same choices."""
    encode_format: Literal["jpg", "png", "webp"] = "jpg"
    """`jpg`, `png` or `webp`."""
    encode_quality: int | None = Field(None, ge=1, le=100)
    """By default 95, and a JPEG that needs no change keeps its bytes."""
    max_pixels: int = Field(100_000_000, ge=1, le=170_000_000)
    """Larger images are rejected before they are decoded."""


class SizeLimits(Settings):
    """Applied to the index, so that changing them fetches nothing again."""

    min_image_size: int = Field(0, ge=0)
    """Reject an image whose original short side is shorter."""
    max_image_area: float | None = Field(None, gt=0)
    """Reject an image whose original has more pixels."""
    max_aspect_ratio: float | None = Field(None, ge=1)
    """Reject an image whose long side is more than this many times its short side."""

    def fault(self, width: int, height: int) -> str:
        """The reason to reject an original of this size, if there is one."""
        if min(width, height) < self.min_image_size:
            return "too_small"
        if self.max_image_area and width * height > self.max_image_area:
            return "too_large"
        if self.max_aspect_ratio and max(width, height) > self.max_aspect_ratio * min(
            width, height
        ):
            return "too_narrow"
        return ""
