import hashlib
import json

DIGEST_CHARACTERS = 32  # MLflow takes digests of up to 36.


def digest(value: object) -> str:
    """A stable hash of JSON data."""
    return digest_of_text(json.dumps(value, sort_keys=True, separators=(",", ":")))


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:DIGEST_CHARACTERS]


def content_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def fraction(text: str, purpose: str) -> float:
    """A stable number in [0, 1), independent for each purpose."""
    return int(digest_of_text(f"{purpose}:{text}")[:13], 16) / 16**13
