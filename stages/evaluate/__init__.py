"""Tasks. Each is a function from a `Trial` to its metrics, named here and imported when it runs."""

from typing import NamedTuple


class TaskEntry(NamedTuple):
    implementation: str
    needs_labels: bool = False


TASKS = {
    "zero_shot": TaskEntry("stages.evaluate.zero_shot:zero_shot", needs_labels=True),
    "retrieval": TaskEntry("stages.evaluate.retrieval:retrieval"),
}
