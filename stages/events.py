"""What a stage can log. The driver shows it to the user and carries it to MLflow."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Metrics(NamedTuple):
    values: dict[str, float]
    step: int = 0


class Artifact(NamedTuple):
    name: str
    data: bytes
    shows: Sequence[str] = ()
    """The `key` or `sha256` of each sample in it, so that `forget` can find it."""


class Progress(NamedTuple):
    done: float
    total: float | None
    summary: str


class Note(NamedTuple):
    text: str


Event = Metrics | Artifact | Progress | Note
Log = Callable[[Event], None]
