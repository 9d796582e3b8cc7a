import html
import html.entities
import re
import unicodedata

# Only entities that end in a semicolon: "rock&regret" has no registered sign in it.
ENTITY = re.compile(r"&(#\d{1,7}|#[xX][\da-fA-F]{1,6}|[a-zA-Z]\w{1,31});")
# Controls other than white space, and marks with no width. The joiners that scripts need stay.
INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u200b\ufeff\ud800-\udfff]")


def normalise(caption: str) -> str:
    """Composed Unicode, entities decoded, and single spaces."""
    for _ in range(2):  # Pages often escape their text twice.
        if "&" in caption:
            caption = ENTITY.sub(_decode, caption)
    return " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", caption)).split())


def _decode(entity: re.Match[str]) -> str:
    known = entity[1].startswith("#") or f"{entity[1]};" in html.entities.html5
    return html.unescape(entity[0]) if known else entity[0]
