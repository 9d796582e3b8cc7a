"""The cluster as stages see it. Ray is imported, and started, only when there is work for it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from typing import Any, NamedTuple, Self, TypeVar

from cluster.storage import Storage
from cluster.worker import Worker

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_CORES_PER_MODEL = 8


class Resources(NamedTuple):
    cpus: int
    gpus: int
    cpus_per_node: int


class Cluster:
    """A connection to the Ray cluster at `address`, or to a private one on this machine.

    Workers look in `code_folders` for modules that are not installed.
    """

    def __init__(self, address: str | None = None, code_folders: Sequence[str] = ()) -> None:
        self.address = address
        self.code_folders = tuple(code_folders)
        self._session = ExitStack()
        self._connected = False
        self.users = 1
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._connected = False
        self._session.close()

    def resources(self) -> Resources:
        """Of the whole cluster."""
        self._connect()
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus = [int(node.get("CPU", 0)) for node in nodes]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        return Resources(max(1, sum(cpus)), gpus, max(1, *cpus))

    def own_resources(self) -> Resources:
        cpus, gpus, per_node = self.resources()
        return Resources(max(1, cpus // self.users), gpus and max(1, gpus // self.users), per_node)

    def shared_by(self, users: int) -> Self:
        """The same connection, on which models take only their part of the cores and GPUs."""
        if users == 1:
            return self
        self._connect()
        part = copy(self)
        part.users = users
        return part

    def stop(self) -> None:
        """Passes Ctrl-C, which only the main thread gets, on to the threads that share it."""
        self._stopping.set()

    def check_stopping(self) -> None:
        if self._stopping.is_set():
            raise KeyboardInterrupt

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Runs one task an item, yielding results as they finish.

        Items are drawn only as cores come free. A task may run more than once.
        """
        in_flight = 2 * self.resources().cpus
        from cluster import tasks

        return tasks.fan_out(tasks.Parcel(function, self.code_folders), items, in_flight)

    def in_order(
        self, function: Callable[[Item], Result], items: Iterable[Item], spread: bool
    ) -> Iterator[Result]:
        """As `map`, in the items' order. Work too small to `spread` is done here, without Ray."""
        if not spread:
            yield from map(function, items)
            return
        early: dict[int, Result] = {}
        due = 0
        for number, result in self.map(lambda p: (p[0], function(p[1])), enumerate(items)):
            early[number] = result
            while due in early:
                yield early.pop(due)
                due += 1

    def map_on_devices(
        self,
        set_up: Callable[[Worker], Callable[[Item], Result]],
        items: Iterable[Item],
        is_small: bool,
    ) -> Iterator[Result]:
        """As `map_with`, for a model. Without GPUs, a large one is shared by several cores."""
        cpus, gpus, per_node = self.own_resources()
        most = 1 if is_small and not gpus else MOST_CORES_PER_MODEL
        cores = max(1, min(cpus // max(1, gpus), per_node, most))
        worker = Worker(send=lambda message: None, cpus=cores, gpu=0 if gpus else None)
        from cluster import actors

        maker = self._maker(lambda: set_up(worker))
        return actors.fan_out(maker, items, gpus or cpus // cores, 1, cores, min(1, gpus))

    def map_with(
        self,
        set_up: Callable[[], Callable[[Item], Result]],
        items: Iterable[Item],
        overlap: int = 1,
        most_workers: int | None = None,
    ) -> Iterator[Result]:
        """As `map`, with a function that `set_up` makes once in each worker.

        A worker has one core, and works on up to `overlap` items at a time, in threads.
        """
        cpus = self.resources().cpus
        from cluster import actors

        return actors.fan_out(self._maker(set_up), items, min(most_workers or cpus, cpus), overlap)

    @contextmanager
    def service(
        self, set_up: Callable[[], Callable[[Item], Result]]
    ) -> Iterator[Callable[[Item], Result]]:
        """A function with state that all workers can call. It starts afresh if its process dies."""
        self._connect()
        from cluster import actors

        with closing(actors.Service(self._maker(set_up))) as service:
            yield service

    def run_group(
        self,
        function: Callable[[Worker], Result],
        workers: int,
        receive: Callable[[Any], None],
        scratch: Storage,
    ) -> Result:
        """Runs a function on workers that share the cores, with a GPU each if there are any.

        Returns the result of rank 0. If a worker dies, all start the function again.
        """
        resources = self.own_resources()
        from cluster import groups, tasks

        shape = groups.Shape.fit(workers, resources, one_machine=self.address is None)
        return groups.run(tasks.Parcel(function, self.code_folders), shape, receive, scratch)

    def _maker(self, set_up: Callable[[], Result]) -> Any:
        from cluster.tasks import Parcel

        return Parcel(lambda _: set_up(), self.code_folders)

    def _connect(self) -> None:
        if not self._connected:
            from cluster.startup import ray_session

            self._session.enter_context(ray_session(self.address))
            self._connected = True
