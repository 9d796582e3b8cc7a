"""Plain Ray tasks, a bounded number at a time."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, Generic, TypeVar

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from cluster.allocator import collect_garbage_less_often, keep_freed_memory
from cluster.errors import Failure

Item = TypeVar("Item")
Result = TypeVar("Result")

RETRIES = 3


class Parcel(Generic[Item, Result]):
    """A function that stays packed until the worker can import the user's modules."""

    def __init__(self, function: Callable[[Item], Result], code_folders: Sequence[str]) -> None:
        self.packed: bytes = cloudpickle.dumps(function)
        self.code_folders = code_folders

    def __call__(self, item: Item) -> Result:
        sys.path += [folder for folder in self.code_folders if folder not in sys.path]
        keep_freed_memory()
        collect_garbage_less_often()
        return cloudpickle.loads(self.packed)(item)


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


_RETRYING: dict[str, Any] = {"max_retries": RETRIES, "retry_exceptions": [OSError]}
call: Any = ray.remote(**_RETRYING)(_call)


def fan_out(parcel: Parcel[Item, Result], items: Iterable[Item], limit: int) -> Iterator[Result]:
    function = ray.put(parcel)
    waiting = iter(items)
    running: list[Any] = []
    with cancelling(running):
        while True:
            running += [
                call.remote(function, item) for item in islice(waiting, limit - len(running))
            ]
            if not running:
                return
            (done,), running[:] = ray.wait(running)
            yield result_of(done)


def result_of(task: Any) -> Any:
    """A task's result, or its own exception rather than Ray's wrapper."""
    try:
        return ray.get(task)
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        reason = str(error).partition("\n")[0]
        raise Failure(f"A worker died {RETRIES + 1} times; is memory short? {reason}") from error


@contextmanager
def cancelling(tasks: list[Any]) -> Iterator[None]:
    """Stops the tasks left in the list if the block is cut short."""
    try:
        yield
    except BaseException:
        if ray.is_initialized():
            for task in tasks:
                ray.cancel(task, force=True)
        raise
