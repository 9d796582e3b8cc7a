"""Methods, in plain torch. The table says what a planner needs to know without importing torch."""

from typing import NamedTuple


class MethodEntry(NamedTuple):
    implementation: str
    sizes: tuple[str, ...]
    losses: tuple[str, ...]
    needs_init: bool = False
    reads_pages: bool = False


METHODS = {
    "coca": MethodEntry(
        "stages.models.coca:Coca",
        sizes=("tiny", "small", "b32", "base", "large", "full"),
        losses=("contrastive", "caption"),
    ),
    "clip": MethodEntry(
        "stages.models.clip:Clip", sizes=("pretrained",), losses=("contrastive",), needs_init=True
    ),
    "udoc": MethodEntry(
        "stages.models.udoc.method:Udoc",
        sizes=("tiny", "small", "base"),
        losses=("sentences", "regions", "codebook", "alignment"),
        reads_pages=True,
    ),
}

SAVED = {name: entry.implementation for name, entry in METHODS.items()}
SAVED["udoc_reader"] = "stages.models.udoc.reader:Reader"
"""The kinds of model that a `config.json` can name. Fine-tuning makes the last."""
