"""Makes MLflow calls in order on a thread of its own, so that no stage waits for them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.quiet import redact
from pipeline.spec import Pipeline

if TYPE_CHECKING:
    from pipeline.experiment import Experiment

Result = TypeVar("Result")
RETRY_SECONDS = 2


class Courier:
    """A call that fails in an outage is made again until it succeeds, and the rest wait for it."""

    def __init__(self, pipeline: Pipeline, warn: Callable[[str], None]) -> None:
        self._pipeline, self._warn = pipeline, warn
        self._calls: SimpleQueue[tuple[Callable[[Experiment], Any], Future[Any]] | None] = (
            SimpleQueue()
        )
        self._thread = threading.Thread(target=self._deliver, daemon=True)
        self._abandoned = threading.Event()
        self.opened: Future[None] = Future()
        self.down_since: float | None = None

    def send(self, call: "Callable[[Experiment], Result]") -> Future[Result]:
        """Calls wait for `start`."""
        future: Future[Result] = Future()
        self._calls.put((call, future))
        return future

    def start(self) -> None:
        self._thread.start()

    def wait(self, future: Future[Result], patience: float) -> Result | None:
        """None if the call was refused, or once an outage has lasted `patience` seconds."""
        self.opened.result()
        while not (self.down_since and time.monotonic() - self.down_since > patience):
            try:
                return None if future.exception(0.1) else future.result()
            except TimeoutError:
                continue
        return future.result() if future.done() and not future.exception() else None

    def close(self, patience: float) -> bool:
        """Returns whether everything was delivered."""
        last = self.send(lambda experiment: True)
        self._calls.put(None)
        try:
            return not self.opened.exception() and bool(self.wait(last, patience))
        finally:
            self._abandoned.set()

    def _deliver(self) -> None:
        try:
            from pipeline.experiment import Experiment, is_passing

            experiment = Experiment.open(self._pipeline)
        except Exception as error:
            self.opened.set_exception(error)
            return
        self.opened.set_result(None)
        for call, future in iter(self._calls.get, None):
            while not future.done():
                try:
                    result = call(experiment)
                    with suppress(InvalidStateError):  # Its sender has given up on it.
                        future.set_result(result)
                    self.down_since = None
                except Exception as error:
                    cause = redact(str(error).partition("\n")[0][:200])
                    if not is_passing(error):
                        self._warn(f"MLflow refused a record: {cause}")
                        future.set_exception(error)
                        continue
                    if not self.down_since:
                        self._warn(f"MLflow is not answering; work goes on meanwhile: {cause}")
                        self.down_since = time.monotonic()
                    if self._abandoned.wait(RETRY_SECONDS):
                        return
