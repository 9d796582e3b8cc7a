"""Valid files that Pillow will not open: early AVIF with alpha, and TIFF with 64-bit samples."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image

CheckSize = Callable[[int, int], object]


def open_rare(data: bytes, check_size: CheckSize) -> Image.Image | None:
    """None if the file is of neither kind."""
    if data[4:12] == b"ftypavif":
        return _avif(data, check_size)
    if data.startswith((b"II*\0", b"MM\0*")):
        return _tiff(data, check_size)
    return None


def _avif(data: bytes, check_size: CheckSize) -> Image.Image:
    import av

    planes: dict[int, Image.Image] = {}
    with av.open(io.BytesIO(data), "r", format="mov") as container:
        streams = container.streams.video[:2]  # The colours, then the alpha.
        for stream in streams:
            check_size(stream.width, stream.height)
        for packet in container.demux(streams):
            for frame in packet.decode():
                planes.setdefault(packet.stream.index, frame.to_image())
    colours, *alpha = (planes[index] for index in sorted(planes))
    if alpha:
        colours.putalpha(alpha[0].convert("L"))
    return colours


def _tiff(data: bytes, check_size: CheckSize) -> Image.Image:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages.first
        if page.axes not in ("YX", "YXS", "SYX") or page.samplesperpixel > 4:
            raise ValueError("it is not a flat picture")
        check_size(page.imagewidth, page.imagelength)
        values = np.nan_to_num(page.asarray()).clip(0)
    values = np.moveaxis(values, 0, -1) if page.axes == "SYX" else values
    return Image.fromarray((values * (255 / max(values.max(), 1))).round().astype(np.uint8))
