"""The small files that share an image's name, in a folder or in a tar."""

import json
from collections.abc import Mapping
from typing import Any

from cluster.storage import is_web_address
from stages.sources.entry import Entry, Wanted, as_columns, as_texts

SIDECAR_SUFFIXES = ("txt", "caption", "json", "cls")
LARGEST_SIDECAR = 16 << 20


def with_sidecars(entry: Entry, sidecars: Mapping[str, bytes], wanted: Wanted) -> Entry:
    """Fills in the entry's text and columns from the files' bytes, by suffix."""
    try:
        texts = {ending: data.decode("utf-8-sig").strip() for ending, data in sidecars.items()}
        fields = json.loads(texts.get("json") or "{}")
    except ValueError as error:
        detail = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        return entry._replace(reason="unreadable_text", detail=str(detail))
    if not isinstance(fields, dict):
        fields = {}
    if wanted.text_columns:
        found = [text for name in wanted.text_columns for text in as_texts(fields.get(name))]
    elif wanted.text == "caption":
        found = _captions(texts.get("txt") or texts.get("caption", ""), fields)
    else:
        found = texts.get("cls", "").splitlines() or as_texts(
            fields.get("labels", fields.get("label"))
        )
    # img2dataset's record of where the image came from, by which a takedown will name it.
    origin = ["url"] if is_web_address(str(fields.get("url"))) else []
    kept = as_columns({name: fields.get(name) for name in (*wanted.keep_columns, *origin)})
    return entry._replace(texts=found or entry.texts, columns=kept)


def _captions(text: str, fields: Mapping[str, Any]) -> list[str]:
    listed = as_texts(fields.get("captions")) or as_texts(fields.get("caption"))
    # A text file that disagrees with the JSON was rewritten since, so it wins.
    return listed if not text or text in listed else as_texts(text.splitlines())
