"""What a metric's name says of it."""

from collections.abc import Collection

HEADLINES = ("top1", "top5", "_r1", "_r10")
LOWER_IS_BETTER = ("loss", "error", "seconds", "overlap", "rejected")


def headlines(names: Collection[str]) -> list[str]:
    return [name for name in names if name.endswith(HEADLINES)] or list(names)[:4]


def gain(name: str, value: float, over: float = 0) -> float:
    """Positive if the value is the better one."""
    return over - value if any(word in name for word in LOWER_IS_BETTER) else value - over
