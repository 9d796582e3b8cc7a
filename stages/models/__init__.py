"""Methods, in plain torch. The table says what a planner needs to know without importing torch."""

from typing import NamedTuple


class MethodEntry(NamedTuple):
    implementation: str
    sizes: tuple[str, ...]
    losses: tuple[str, ...]


METHODS = {
    "coca": MethodEntry(
        "stages.models.coca:Coca",
        sizes=("tiny", "small", "b32", "base", "large", "full"),
        losses=("contrastive", "caption"),
    ),
}
