"""Takedowns that are blocked but not yet erased. Whatever reads samples finishes them first."""

from cluster.errors import Failure
from cluster.storage import Storage
from pipeline.leases import Lease, hold_lease, live_leases, wait_for_removals
from pipeline.spec import Pipeline

FOLDER = "forgotten"


def finish_takedowns(pipeline: Pipeline, *own: Lease) -> list[str]:
    """Returns the artifacts in other tracking stores that still show what was taken down."""
    storage = pipeline.storage
    if not _pending(storage):
        return []
    wait_for_removals(storage)
    with hold_lease(pipeline, removing=True) as lease:
        if not (paths := _pending(storage)):
            return []
        for other in live_leases(storage, lease, *own):
            raise Failure(
                "A sample is blocked, but cannot be erased while another command uses this root "
                f"(process {other.pid} on {other.host}). Try again when it has ended."
            )
        from pipeline.upkeep.erasure import erase

        elsewhere = erase(pipeline, paths)
        for path in paths:
            storage.write(done_path(path), b"done")
    return elsewhere


def done_path(takedown: str) -> str:
    return takedown.removesuffix(".json") + ".done"


def _pending(storage: Storage) -> list[str]:
    paths = storage.sizes(FOLDER)
    return [path for path in paths if path.endswith(".json") and done_path(path) not in paths]
