"""Decides whose turn it is: hosts in rotation, each within what the ledger allows."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from cluster.storage import unique_name
from stages.fetch.ledger import Report

Job = TypeVar("Job")

HOSTS_PER_REPORT = 2048
EAGER_SECONDS, USUAL_SECONDS = 0.05, 1.0
# Downloads run this far ahead, so that the last slow ones time out while there is still work.
BUFFERED_BYTES = 256 << 20
MOST_STALLS = 10
GIVEN_UP_SECONDS = 60


@dataclass(eq=False)
class Host(Generic[Job]):
    name: str
    waiting: deque[Job] = field(default_factory=deque)
    under_way: int = 0
    allowed: int = 0
    paused_until: float = 0
    stalls: int = 0
    """Timeouts and pauses since its last answer."""


class Turns(Generic[Job]):
    """A job that waits for its host takes up none of the worker's capacity.

    `start` is given a job when its turn comes, and `abandon` one whose host has been given up on.
    """

    def __init__(
        self,
        capacity: int,
        ledger: Callable[[Report], dict[str, int]],
        start: Callable[[Host[Job], Job], None],
        abandon: Callable[[Job, str], None],
    ) -> None:
        self._capacity, self._ledger, self._start, self._abandon = capacity, ledger, start, abandon
        self._buffered = 0
        self._name = unique_name()
        self._hosts: dict[str, Host[Job]] = {}
        self._rotation: dict[Host[Job], None] = {}
        self._pauses: dict[str, float] = {}
        self._given_up: dict[str, tuple[float, str]] = {}

    def add(self, name: str, job: Job, first: bool = False) -> None:
        until, cause = self._given_up.get(name, (0, ""))
        if until > time.monotonic():
            self._abandon(job, cause)
            return
        host = self._hosts.get(name) or self._hosts.setdefault(name, Host(name))
        (host.waiting.appendleft if first else host.waiting.append)(job)
        self._offer(host)

    def leave(self, host: Host[Job]) -> None:
        """A request has ended."""
        host.under_way -= 1
        self._capacity += 1
        self._offer(host)
        self._dispatch()

    def buffer(self, size: int) -> None:
        """Counts bytes that wait for the caller, or with a negative size, that it has taken."""
        self._buffered += size
        self._dispatch()

    def stall(self, host: Host[Job], cause: str, pause: float = 0) -> None:
        """Notes a timeout, or a pause that the host asked for. Too many in a row end its jobs."""
        now = time.monotonic()
        host.stalls += now >= host.paused_until
        if pause:
            host.paused_until = max(host.paused_until, now + pause)
            self._pauses[host.name] = pause
        if host.stalls >= MOST_STALLS or pause > GIVEN_UP_SECONDS:
            self._given_up[host.name] = (now + max(pause, GIVEN_UP_SECONDS), cause)
            self._pauses.pop(host.name, None)  # Other workers find out for themselves, and go on.
            while host.waiting:
                self._abandon(host.waiting.popleft(), cause)

    async def keep_reporting(self) -> None:
        holding, started = False, time.monotonic()
        while True:
            if self._hosts or holding:
                holding = await self._report()
            reported = time.monotonic()
            # Often at first, when the other workers arrive and wait for their shares.
            pause = min(USUAL_SECONDS, (reported - started) / 4)
            await asyncio.sleep(EAGER_SECONDS)
            while not self._is_starved() and time.monotonic() - reported < pause:
                await asyncio.sleep(EAGER_SECONDS)

    @property
    def _has_room(self) -> bool:
        return self._capacity > 0 and self._buffered < BUFFERED_BYTES

    def _is_starved(self) -> bool:
        """Whether there is room for more, and a host with no allowance or none to use it for."""
        hosts = islice(self._hosts.values(), HOSTS_PER_REPORT)
        return self._has_room and any(not host.under_way for host in hosts)

    async def _report(self) -> bool:
        self._hosts = {name: h for name, h in self._hosts.items() if h.waiting or h.under_way}
        # Those that already hold an allowance are always listed, since leaving one out ends it.
        hosts = [
            host
            for number, host in enumerate(self._hosts.values())
            if number < HOSTS_PER_REPORT or host.allowed or host.under_way
        ]
        needs = {host.name: (len(host.waiting) + host.under_way, host.under_way) for host in hosts}
        report, self._pauses = Report(self._name, needs, self._pauses), {}
        allowed = await asyncio.to_thread(self._ledger, report)
        for host in hosts:
            host.allowed = allowed[host.name]
            self._offer(host)
        return bool(hosts)

    def _offer(self, host: Host[Job]) -> None:
        if host.waiting and host.under_way < host.allowed:
            self._rotation[host] = None
            self._dispatch()

    def _dispatch(self) -> None:
        while self._has_room and self._rotation:
            del self._rotation[host := next(iter(self._rotation))]
            if (
                host.waiting
                and host.under_way < host.allowed
                and host.paused_until <= time.monotonic()
            ):
                self._capacity -= 1
                host.under_way += 1
                self._rotation[host] = None
                self._start(host, host.waiting.popleft())
