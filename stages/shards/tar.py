"""Writes samples as WebDataset tars, the same bytes every time."""

import json
from collections.abc import Container
from typing import IO, Any

from stages.shards.index import Row

BLOCK = 512
# A ustar header after the name and size: time 0, a blank checksum, an ordinary file.
_OWNER = b"0000444\0" + b"0000000\0" * 2
_TAIL = (b"00000000000\0", b" " * 8, b"0" + bytes(100) + b"ustar\x0000" + bytes(247))
_FIXED_SUM = sum(_OWNER) + sum(map(sum, _TAIL))


class TarWriter:
    """Builds headers itself: for small images, tarfile costs more than decoding them."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.position = 0

    def add(self, name: str, data: bytes) -> int:
        """Returns the offset of the member's bytes."""
        encoded, size = name.encode(), b"%011o\0" % len(data)
        checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded) + sum(size))
        header = (encoded.ljust(100, b"\0"), _OWNER, size, _TAIL[0], checksum, _TAIL[2])
        offset = self.position + BLOCK
        self.position += self.file.write(b"".join((*header, data, bytes(-len(data) % BLOCK))))
        return offset

    def add_sample(self, row: Row, image: bytes) -> int:
        """Returns the offset of the image."""
        offset = self.add(f"{row.key}.{row.format}", image)
        described = json.dumps(describe(row), ensure_ascii=False)
        if row.layout:  # Spliced in, since parsing it would cost as much as making it did.
            described = f"{described[:-1]}, {row.layout[1:]}"
        self.add(f"{row.key}.json", described.encode())
        self.add(f"{row.key}.txt", row.text.encode())
        return offset

    def close(self) -> None:
        self.file.write(bytes(2 * BLOCK))


def describe(row: Row) -> dict[str, Any]:
    """A sample's JSON member, less a page's layout."""
    fields = {
        "key": row.key,
        "source": row.source,
        "page": row.page,
        "captions": row.captions,
        "original_captions": row.original_captions,
        "labels": row.labels,
        "classes": row.classes,
        "split": row.split,
        "width": row.width,
        "height": row.height,
        "original_width": row.original_width,
        "original_height": row.original_height,
    }
    ours = {name: value for name, value in fields.items() if value}
    return own_columns(row, taken=ours) | ours


def own_columns(row: Row, taken: Container[str]) -> dict[str, Any]:
    """The user's columns. One whose name is taken gets the prefix `own_`."""
    columns = json.loads(row.columns) if row.columns else {}
    return {f"own_{name}" if name in taken else name: cell for name, cell in columns.items()}
