"""Ray actors, for work that keeps something between items, such as connections or a model."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import ray

from cluster.tasks import RETRIES, Parcel, result_of

START_PATIENCE_SECONDS = 5


class _Holder:
    def __init__(self, parcel: Parcel[None, Callable[[Any], Any]]) -> None:
        self.parcel = parcel
        self.lock = threading.Lock()

    def ready(self) -> None:
        """Not in `__init__`, where an error would pass for the actor's death."""
        with self.lock:
            if not hasattr(self, "function"):
                self.function = self.parcel(None)

    def call(self, item: Any) -> Any:
        self.ready()  # It may have been restarted.
        return self.function(item)


def _start(parcel: Parcel[None, Any], overlap: int, cpus: int, gpus: int = 0) -> Any:
    options: dict[str, Any] = {"max_restarts": RETRIES, "max_task_retries": RETRIES}
    options |= {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": overlap}
    holder: Any = ray.remote(**options)(_Holder)
    return holder.remote(parcel)


class Service:
    """One function for the whole cluster, called one item at a time. It can be sent to workers."""

    def __init__(self, parcel: Parcel[None, Any]) -> None:
        self._actor = _start(parcel, cpus=0, overlap=1)

    def __call__(self, item: Any) -> Any:
        return result_of(self._actor.call.remote(item))

    def close(self) -> None:
        ray.kill(self._actor)


def fan_out(
    parcel: Parcel[None, Any],
    items: Iterable[Any],
    most: int,
    overlap: int,
    cpus: int = 1,
    gpus: int = 0,
) -> Iterator[Any]:
    waiting = iter(items)
    first = list(islice(waiting, most))
    waiting = chain(first, waiting)
    actors = [_start(parcel, overlap, cpus, gpus) for _ in first]
    # Only actors that are up get items: on a busy cluster, the others may never get a core.
    starting = {actor.ready.remote(): actor for actor in actors}
    running: dict[Any, Any] = {}
    patient_until = time.monotonic() + START_PATIENCE_SECONDS
    try:
        while True:
            # Until all are up, the first must not take every item for itself.
            limit = 1 if starting and time.monotonic() < patient_until else overlap
            up = [actor for actor in actors if actor not in starting.values()]
            load = Counter(running.values())
            free = [actor for turn in range(limit) for actor in up if load[actor] <= turn]
            for actor, item in zip(free, waiting, strict=False):
                running[actor.call.options(retry_exceptions=[OSError]).remote(item)] = actor
            if not running and (up or not starting):
                return
            for done in ray.wait([*running, *starting], timeout=1)[0]:
                result = result_of(done)
                if starting.pop(done, None) is None:
                    del running[done]
                    yield result
    finally:
        for actor in actors if ray.is_initialized() else ():
            ray.kill(actor)
