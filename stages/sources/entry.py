from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json

from cluster.listing import MISSING, File

LARGEST_IMAGE = 1 << 30


class Entry(NamedTuple):
    """One mention of an image in a source. Entries with the same `source` become one sample."""

    source: str
    texts: Sequence[str] = ()
    """Its captions or its labels, whichever were asked for."""
    columns: str = ""
    """The user's own columns, as a JSON object."""
    url: str = ""
    offset: int = 0
    size: int | None = None
    content: str = ""
    reason: str = ""
    detail: str = ""

    def at(self, file: File) -> "Entry":
        if file.size == MISSING:
            return self._replace(reason="missing_file")
        if file.size > LARGEST_IMAGE:
            return self._replace(reason="too_many_bytes", detail=f"{file.size:,}")
        return self._replace(url=file.url, size=file.size, content=file.content)


@dataclass(frozen=True)
class Wanted:
    """What a stage wants from its source. Columns that are not named are looked for."""

    text: Literal["caption", "label"]
    text_columns: Sequence[str] | None = ()
    """None if no text is wanted."""
    image_column: str | None = None
    keep_columns: Sequence[str] = ()
    image_folder: str | None = None


def as_texts(value: object) -> list[str]:
    """The non-empty texts in a cell, which may hold one value or a list."""
    items = value if isinstance(value, list | tuple) else [value]
    items = [_text_field(item) if isinstance(item, dict) else item for item in items]
    present = (item for item in items if item is not None and item == item)  # NaN is an empty cell.
    whole = (
        int(item) if isinstance(item, float) and item.is_integer() else item for item in present
    )
    return [text for item in whole if (text := str(item).strip())]


def _text_field(fields: dict[str, Any]) -> object:
    return next((fields[key] for key in ("raw", "caption", "text", "name") if key in fields), None)


def as_columns(values: dict[str, Any]) -> str:
    if not values:
        return ""
    return to_json(values, bytes_mode="base64", inf_nan_mode="null", fallback=str).decode()
