from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Worker:
    """What a member of a worker group knows of its place."""

    send: Callable[[Any], None]
    """Carries a message to the driver."""
    cpus: int
    gpu: int | None = None
    """The index of this worker's CUDA device."""
    rank: int = 0
    count: int = 1
    rendezvous: str | None = None
    """Where the members meet, as a torch.distributed `init_method`."""


class Deferred:
    """A call of `module:function` that only workers import, which spares the driver torch."""

    def __init__(self, function: str, *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, worker: Worker) -> Any:
        return resolve_name(self.function)(worker, *self.arguments)
