from PIL import ExifTags

from stages.images import jpeg

LONGEST_VALUE = 200
# Pointers, and blocks in which a camera or an editor may repeat the location.
SKIPPED = {"GPSInfo", "ExifOffset", "MakerNote", "XMLPacket", "UserComment"}


def exif_without_location(data: bytes) -> dict[str, str]:
    """A JPEG's tags, under the names that img2dataset gives them."""
    exif = jpeg.exif(data) if data.startswith(jpeg.SIGNATURE) else None
    if not exif:
        return {}
    try:
        groups = {"Image": dict(exif), "EXIF": exif.get_ifd(ExifTags.IFD.Exif)}
    except Exception:  # Damaged tags fail in many ways, and the picture is still good.
        return {}
    return {
        f"{group} {name}": str(value).strip("\0 ")[:LONGEST_VALUE]
        for group, tags in groups.items()
        for tag, value in tags.items()
        if (name := ExifTags.TAGS.get(tag)) and name not in SKIPPED and not isinstance(value, bytes)
    }
