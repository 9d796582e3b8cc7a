"""Shares each host's limit among the workers of a cluster."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

SILENT_WORKER_SECONDS = 60
RECOVERY_SECONDS = 20


class Report(NamedTuple):
    """A worker's whole state. It gives up its allowance for any host that it leaves out."""

    worker: str
    needs: dict[str, tuple[int, int]]
    """For each host: its requests in all, and those of them that are under way."""
    pauses: dict[str, float]
    """Hosts that have asked to be left alone since the last report, with the seconds."""


@dataclass
class _Claim:
    allowed: int = 0
    held: int = 0
    """The most that the worker can have under way before its next report."""


@dataclass
class _Slowdown:
    limit: int
    paused_until: float


@dataclass
class Ledger:
    """Workers report now and then, and between reports reuse what they were allowed.

    So a request costs no message. An allowance that is taken from one worker goes to another
    only after the first has reported again, which keeps the sum within the limit at all times.
    """

    per_host: int
    _claims: defaultdict[str, dict[str, _Claim]] = field(default_factory=lambda: defaultdict(dict))
    _workers: dict[str, tuple[float, set[str]]] = field(default_factory=dict)
    _slowdowns: dict[str, _Slowdown] = field(default_factory=dict)

    def __call__(self, report: Report) -> dict[str, int]:
        """How many requests the worker may have under way to each host."""
        now = time.monotonic()
        for host, seconds in report.pauses.items():
            self._slow_down(host, now, seconds)
        for worker in [
            w for w, (heard, _) in self._workers.items() if now - heard > SILENT_WORKER_SECONDS
        ]:
            self._release(worker, self._workers.pop(worker)[1])
        _, before = self._workers.get(report.worker, (now, set()))
        self._release(report.worker, before - report.needs.keys())
        self._workers[report.worker] = (now, set(report.needs))
        return {
            host: self._allow(report.worker, host, *need, now)
            for host, need in report.needs.items()
        }

    def _allow(self, worker: str, host: str, requests: int, under_way: int, now: float) -> int:
        claims, limit = self._claims[host], self._limit(host, now)
        claim = claims.setdefault(worker, _Claim())
        others = sum(other.held for other in claims.values()) - claim.held
        allowed = max(0, min(requests, -(-limit // len(claims)), limit - others))
        claim.allowed, claim.held = allowed, max(allowed, claim.allowed, under_way)
        return allowed

    def _limit(self, host: str, now: float) -> int:
        if not (slowdown := self._slowdowns.get(host)):
            return self.per_host
        if now < slowdown.paused_until:
            return 0
        limit = slowdown.limit + int((now - slowdown.paused_until) / RECOVERY_SECONDS)
        if limit >= self.per_host:
            del self._slowdowns[host]
        return min(limit, self.per_host)

    def _slow_down(self, host: str, now: float, seconds: float) -> None:
        """Halves the limit, once however many workers report the same refusal."""
        if limit := self._limit(host, now):
            self._slowdowns[host] = _Slowdown(max(1, limit // 2), now)
        slowdown = self._slowdowns[host]
        slowdown.paused_until = max(slowdown.paused_until, now + seconds)

    def _release(self, worker: str, hosts: set[str]) -> None:
        for host in hosts:
            del self._claims[host][worker]
            if not self._claims[host]:
                del self._claims[host]
