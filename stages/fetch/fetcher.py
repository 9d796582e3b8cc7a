"""Downloads URLs politely, and always ends."""

import asyncio
import random
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import uvloop
from yarl import URL

from stages.errors import Rejected
from stages.fetch.client import Client, Redirect, Retryable, parse_url
from stages.fetch.ledger import Report
from stages.fetch.robots import Robots, backoff
from stages.fetch.settings import FetchSettings
from stages.fetch.turns import Host, Turns

_Outcome = tuple[int, bytes | Rejected]

BURST = 32
EXTRA_TRIES_WHEN_PAUSED = 3


@dataclass
class _Call:
    outcomes: SimpleQueue[_Outcome] = field(default_factory=SimpleQueue)
    cancelled: bool = False


@dataclass(slots=True)
class _Job:
    url: URL
    seconds_left: float
    index: int
    call: _Call
    tries: int = 1
    redirects: int = 0


class Fetcher:
    """One for each process, with its event loop on a thread of its own.

    Connections, robots.txt and DNS answers are shared by all calls of `fetch`, which may overlap.
    """

    def __init__(self, settings: FetchSettings, ledger: Callable[[Report], dict[str, int]]) -> None:
        self._settings = settings
        self._working = threading.Lock()
        self._turns = Turns(settings.connections, ledger, self._start, self._abandon)
        self._tasks: set[asyncio.Task[None]] = set()
        self._broken: Future[None] = Future()
        _allow_many_sockets()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()

    def fetch(self, urls: Sequence[str]) -> Iterator[tuple[int, bytes | Rejected]]:
        """Yields each URL's index and outcome, as they come.

        Downloads wait while the outcomes are not taken, so a slow caller bounds the memory.
        Callers get their outcomes in bursts, one caller at a time: threads that all work at once
        lose a third of the time to handing the interpreter around.
        """
        call = _Call()

        async def submit() -> None:
            # Shuffled, so that a run of bad rows does not look like a dead host.
            for index in random.Random(0).sample(range(len(urls)), len(urls)):
                try:
                    self._queue(_Job(parse_url(urls[index]), self._settings.timeout, index, call))
                except Rejected as fault:
                    call.outcomes.put((index, fault))

        self._loop.call_soon_threadsafe(self._spawn, submit())
        bursts = self._bursts(call.outcomes, len(urls))
        try:
            for burst in bursts:
                with self._working:
                    yield from burst
        finally:
            call.cancelled = True
            for _ in bursts:  # If the caller failed, its downloads must still leave the buffer.
                pass

    def close(self) -> None:
        async def finish() -> None:
            for task in self._tasks:
                task.cancel()
            await self._client.close()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _bursts(self, outcomes: SimpleQueue[_Outcome], count: int) -> Iterator[list[_Outcome]]:
        while count:
            if self._broken.done():
                self._broken.result()
            try:
                burst = [outcomes.get(timeout=1)]
            except Empty:
                continue
            burst += [outcomes.get() for _ in range(min(BURST - 1, outcomes.qsize()))]
            count -= len(burst)
            yield burst
            taken = sum(len(outcome) for _, outcome in burst if isinstance(outcome, bytes))
            self._loop.call_soon_threadsafe(self._turns.buffer, -taken)

    async def _open(self) -> None:
        self._client = Client(self._settings)
        self._robots = Robots(self._client, self._settings)
        self._spawn(self._turns.keep_reporting())

    def _spawn(self, work: Any) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception() and not self._broken.done():
                self._broken.set_exception(task.exception())  # An error, never a silent stall.

        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(ended)

    def _queue(self, job: _Job) -> None:
        port = "" if job.url.is_default_port() else f":{job.url.port}"
        host = (job.url.raw_host or "").lower().rstrip(".") + port
        self._turns.add(host, job, first=job.tries > 1 or job.redirects > 0)

    def _start(self, host: Host[_Job], job: _Job) -> None:
        self._spawn(self._attempt(host, job))

    def _abandon(self, job: _Job, cause: str) -> None:
        self._deliver(job, Rejected("host_unresponsive", f"given up after {cause}", passing=True))

    def _deliver(self, job: _Job, outcome: bytes | Rejected) -> None:
        if isinstance(outcome, bytes):
            self._turns.buffer(len(outcome))
        job.call.outcomes.put((job.index, outcome))

    async def _attempt(self, host: Host[_Job], job: _Job) -> None:
        outcome: bytes | Redirect | Rejected
        try:
            if job.call.cancelled:
                raise Rejected("cancelled", passing=True)
            if self._settings.robots_txt:
                await self._robots.check(job.url)
            outcome = await self._request(host, job)
        except Rejected as fault:
            outcome = fault.with_traceback(None)
        except Exception as error:  # Whatever one server manages to provoke costs only its row.
            outcome = Rejected("bad_reply", repr(error), passing=True)
        delay = self._delay_before_next(job, outcome)
        if delay is not None:
            self._loop.call_later(delay, self._queue, job)
        elif isinstance(outcome, Redirect):
            self._deliver(job, Rejected("too_many_redirects", f"over {job.redirects}"))
        else:
            self._deliver(job, outcome)
        self._turns.leave(host)

    async def _request(self, host: Host[_Job], job: _Job) -> bytes | Redirect:
        started = time.monotonic()
        try:
            reply = await self._client.get(job.url, job.seconds_left, last=not host.waiting)
        except Rejected as fault:
            pause = fault.pause if isinstance(fault, Retryable) else None
            if pause or fault.reason == "timeout":
                self._turns.stall(host, fault.reason, pause or 0)
            else:
                host.stalls = 0
            raise
        finally:
            job.seconds_left -= time.monotonic() - started
        host.stalls = 0
        return reply

    def _delay_before_next(self, job: _Job, outcome: bytes | Redirect | Rejected) -> float | None:
        """Readies the job for another request, if it is to have one."""
        if isinstance(outcome, Redirect) and job.redirects < self._settings.max_redirects:
            job.url, job.redirects = outcome.url, job.redirects + 1
            return 0
        if isinstance(outcome, Retryable) and (retries := self._settings.retries):
            # Each pause halves the host's limit, and it may take a few to find the right one.
            extra = EXTRA_TRIES_WHEN_PAUSED if outcome.reason == "http_429" else 0
            if job.tries <= retries + extra:
                job.tries += 1
                # A pause is kept by the host's queue, for all of its jobs.
                return 0 if outcome.pause else backoff(job.tries - 1) * random.uniform(1, 1.5)
        return None


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
