"""Tells a run that is going on from one that was killed."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from cluster.errors import Failure
from cluster.storage import unique_name
from pipeline.spec import Pipeline
from stages.hashing import digest
from stages.output import Record, parse

RENEW_SECONDS = 30
STALE_SECONDS = 600


class Lease(Record):
    token: str
    tracking: str
    host: str
    pid: int
    process_started: float
    renewed: float

    @property
    def path(self) -> str:
        return f"leases/{self.token}.json"

    def is_abandoned(self) -> bool:
        if self.host != socket.gethostname():
            return time.time() - self.renewed > STALE_SECONDS
        try:
            process = psutil.Process(self.pid)
            another = abs(process.create_time() - self.process_started) > 5
            return another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


@contextmanager
def hold_lease(pipeline: Pipeline) -> Iterator[Lease]:
    """Keeps a lease fresh. It stays behind unless the holder removes it."""
    process = psutil.Process()
    lease = Lease(
        token=unique_name(),
        tracking=digest(pipeline.tracking),
        host=socket.gethostname(),
        pid=process.pid,
        process_started=process.create_time(),
        renewed=time.time(),
    )
    released = threading.Event()

    def write() -> None:
        renewed = lease.model_copy(update={"renewed": time.time()})
        pipeline.storage.write(lease.path, renewed.model_dump_json().encode())

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(Exception):  # The store may be back in time for the next renewal.
                write()

    write()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        released.set()
        renewer.join()


def close_abandoned_runs(pipeline: Pipeline) -> None:
    """Marks as KILLED the MLflow runs whose process ended without a word."""
    for path in pipeline.storage.records("leases"):
        # Another command may have come first, and a server that is down can wait for the next.
        with suppress(FileNotFoundError, Failure):
            lease = parse(Lease, pipeline.storage.read(path))
            if lease.tracking == digest(pipeline.tracking) and lease.is_abandoned():
                from pipeline.experiment import Experiment

                Experiment.open(pipeline).close_runs(lease.token, lease.renewed)
                pipeline.storage.remove(path)
