"""Tasks. Each is a function from a `Trial` to its metrics, named here and imported when it runs."""

from typing import NamedTuple


class TaskEntry(NamedTuple):
    implementation: str
    needs: tuple[str, ...] = ("model",)
    """The settings that must be given."""
    needs_labels: bool = False
    needs_pages: bool = False


TASKS = {
    "zero_shot": TaskEntry("stages.evaluate.zero_shot:zero_shot", needs_labels=True),
    "retrieval": TaskEntry("stages.evaluate.retrieval:retrieval"),
    "ocr_quality": TaskEntry(
        "stages.evaluate.ocr_quality:ocr_quality", needs=("truth",), needs_pages=True
    ),
    "entity_labelling": TaskEntry(
        "stages.evaluate.entity_labelling:entity_labelling", ("model", "train"), needs_pages=True
    ),
    "document_classification": TaskEntry(
        "stages.evaluate.document_classification:document_classification",
        ("model", "train"),
        needs_pages=True,
    ),
}
