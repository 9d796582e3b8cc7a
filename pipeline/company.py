"""What runs that go on side by side in one process have in common."""

import threading
from contextlib import AbstractContextManager

from cluster.session import Cluster
from pipeline.results import StepResult
from pipeline.spec import Step
from stages.stage import DATA_KINDS


class Company:
    def __init__(self, shared_steps: frozenset[str], cluster: Cluster) -> None:
        self.shared_steps, self.whole_cluster = shared_steps, cluster
        self.failures: dict[str, StepResult] = {}
        """By identity, so that a step which failed for one variant is not tried by the next."""
        self._locks: dict[str, threading.Lock] = {}

    def turn(self, step: Step, identity: str) -> AbstractContextManager[object]:
        """The same work is done by whichever comes first. Data steps always take turns, since
        different ones may want the same images."""
        is_data = step.stage.produces in DATA_KINDS
        return self._locks.setdefault("data" if is_data else identity, threading.Lock())
