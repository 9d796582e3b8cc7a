"""Downloads URLs politely, and always ends."""

import asyncio
import random
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import uvloop
from yarl import URL

from stages.errors import Rejected
from stages.fetch.client import Client, Redirect, Retryable, parse_url
from stages.fetch.ledger import Report
from stages.fetch.robots import Robots, backoff
from stages.fetch.settings import FetchSettings
from stages.fetch.turns import Host, Turns

Result = TypeVar("Result")

# More than one, so that a worker with the last shard can use an idle neighbour's core.
PROCESSING_THREADS = 2
EXTRA_TRIES_WHEN_PAUSED = 3


@dataclass(slots=True)
class _Job:
    url: URL
    seconds_left: float
    deliver: Callable[[bytes | Rejected, bool], None]
    """Takes the outcome, and whether it holds some of the worker's capacity."""
    tries: int = 1
    redirects: int = 0


class Fetcher:
    """One for each process, with its event loop on a thread of its own.

    Connections, robots.txt and DNS answers are shared by all calls of `fetch`, which may overlap.
    """

    def __init__(self, settings: FetchSettings, ledger: Callable[[Report], dict[str, int]]) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(PROCESSING_THREADS)
        self._turns = Turns(settings.connections, ledger, self._start, self._abandon)
        self._tasks: set[asyncio.Task[None]] = set()
        self._broken: Future[None] = Future()
        _allow_many_sockets()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()

    def fetch(
        self, urls: Sequence[str], process: Callable[[int, bytes | Rejected], Result]
    ) -> Iterator[Result]:
        """Yields `process(index, outcome)` for every URL, as they finish.

        Downloads wait while the results are not taken, so a slow writer bounds the memory.
        """
        results: SimpleQueue[tuple[Future[Result], bool]] = SimpleQueue()

        def deliver(index: int, outcome: bytes | Rejected, holding: bool) -> None:
            results.put((self._threads.submit(process, index, outcome), holding))

        def submit() -> None:
            for index, text in enumerate(urls):
                try:
                    self._queue(
                        _Job(parse_url(text), self._settings.timeout, partial(deliver, index))
                    )
                except Rejected as fault:
                    deliver(index, fault, False)

        self._loop.call_soon_threadsafe(submit)
        taken = (self._take(results) for _ in urls)
        try:
            for result in taken:
                yield result.result()
        finally:
            for _ in taken:  # If the caller failed, its jobs must still give their capacity back.
                pass

    def close(self) -> None:
        async def finish() -> None:
            for task in self._tasks:
                task.cancel()
            await self._client.close()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._threads.shutdown()

    def _take(self, results: SimpleQueue[tuple[Future[Any], bool]]) -> Future[Any]:
        while not self._broken.done():
            with suppress(Empty):
                result, holding = results.get(timeout=1)
                result.exception()
                if holding:
                    self._loop.call_soon_threadsafe(self._turns.release)
                return result
        return self._broken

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
        job.deliver(Rejected("host_unresponsive", f"given up after {cause}", passing=True), False)

    async def _attempt(self, host: Host[_Job], job: _Job) -> None:
        outcome: bytes | Redirect | Rejected
        try:
            if self._settings.robots_txt:
                await self._robots.check(job.url)
            outcome = await self._request(host, job)
        except Rejected as fault:
            outcome = fault.with_traceback(None)
        delay = self._delay_before_next(job, outcome)
        if delay is not None:
            self._loop.call_later(delay, self._queue, job)
            self._turns.release()
        elif isinstance(outcome, Redirect):
            job.deliver(Rejected("too_many_redirects", f"over {job.redirects}"), True)
        else:
            job.deliver(outcome, True)
        self._turns.leave(host)

    async def _request(self, host: Host[_Job], job: _Job) -> bytes | Redirect:
        started = time.monotonic()
        try:
            reply = await self._client.get(job.url, job.seconds_left)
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
