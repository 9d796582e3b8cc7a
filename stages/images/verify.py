import hashlib

from stages.errors import Rejected

ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


def verify_hash(data: bytes, expected: object) -> None:
    """The hash's length tells its algorithm. A row without one fails too."""
    digits = str(expected or "").strip().lower()
    if len(digits) not in ALGORITHMS:
        raise Rejected("hash_mismatch", f"{digits!r} is no MD5, SHA-1, SHA-256 or SHA-512")
    if hashlib.new(ALGORITHMS[len(digits)], data, usedforsecurity=False).hexdigest() != digits:
        raise Rejected("hash_mismatch")
