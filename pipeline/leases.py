"""Says who is using a root, and tells a command that is going on from one that was killed.

Each side writes its own lease before it looks for the other's, so at least one sees the other.
"""

import random
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

import psutil

from cluster.errors import Failure
from cluster.storage import Storage, unique_name
from pipeline.spec import Pipeline
from stages.output import Record, overwrite, read_records

RENEW_SECONDS = 30
STALE_SECONDS = 600
POLL_SECONDS = 0.5


class Lease(Record):
    token: str
    tracking: str
    host: str
    pid: int
    process_started: float
    renewed: float
    removing: bool = False
    """Its holder is removing data, and no step may start meanwhile."""
    claim: str = ""
    """Names work that only one command at a time may do."""
    ended: bool = False
    """Left behind for a later command, since MLflow lacks the end of its run."""

    @property
    def path(self) -> str:
        return f"leases/{self.token}{'-ended' * self.ended}.json"

    def is_abandoned(self) -> bool:
        if self.ended or self.host != socket.gethostname():
            return self.ended or time.time() - self.renewed > STALE_SECONDS
        try:
            process = psutil.Process(self.pid)
            another = abs(process.create_time() - self.process_started) > 5
            return another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def write(self, storage: Storage, **changes: object) -> None:
        changed = self.model_copy(update={"renewed": time.time(), **changes})
        overwrite(storage, changed.path, changed)


@contextmanager
def hold_lease(pipeline: Pipeline, removing: bool = False, claim: str = "") -> Iterator[Lease]:
    process = psutil.Process()
    lease = Lease(
        token=unique_name(),
        tracking=pipeline.tracking_digest,
        host=socket.gethostname(),
        pid=process.pid,
        process_started=process.create_time(),
        renewed=time.time(),
        removing=removing,
        claim=claim,
    )
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(Exception):  # The store may be back in time for the next renewal.
                lease.write(pipeline.storage)

    lease.write(pipeline.storage)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        released.set()
        renewer.join()
        pipeline.storage.remove(lease.path)


@contextmanager
def claiming(pipeline: Pipeline, work: str, wait: bool) -> Iterator[bool]:
    """Whether the work is ours. Of two that claim it at once, both step back for a random time."""
    claim = f"{work} {pipeline.name_digest}"

    def is_taken(*own: Lease) -> bool:
        return any(lease.claim == claim for lease in _live(pipeline.storage, own))

    while True:
        if not is_taken():
            with hold_lease(pipeline, claim=claim) as lease:
                if not is_taken(lease):
                    yield True
                    return
        elif not wait:
            yield False
            return
        time.sleep(random.uniform(0, 2 * POLL_SECONDS))


def live_leases(storage: Storage, *own: Lease) -> list[Lease]:
    """Those of other commands that use the root's data."""
    return [lease for lease in _live(storage, own) if not lease.claim]


def _live(storage: Storage, own: Sequence[Lease]) -> list[Lease]:
    tokens = {lease.token for lease in own}
    return [x for x in _leases(storage) if x.token not in tokens and not x.is_abandoned()]


def wait_for_removals(storage: Storage, tell: Callable[[str], None] = lambda text: None) -> None:
    for waits in count():
        if not any(lease.removing for lease in live_leases(storage)):
            return
        if not waits:
            tell("waiting for a gc or forget in this root to end")
        time.sleep(POLL_SECONDS)


def close_abandoned_runs(pipeline: Pipeline) -> None:
    """Marks as KILLED the MLflow runs whose process ended without a word."""
    for lease in _leases(pipeline.storage):
        if lease.tracking == pipeline.tracking_digest and lease.is_abandoned():
            from pipeline.experiment import Experiment

            with suppress(Failure):  # A server that is down can wait for the next command.
                Experiment.open(pipeline).close_runs(lease.token, lease.renewed)
                pipeline.storage.remove(lease.path)


def _leases(storage: Storage) -> list[Lease]:
    return list(read_records(storage, Lease, storage.records("leases")).values())
