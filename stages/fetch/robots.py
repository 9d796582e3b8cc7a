"""robots.txt, as RFC 9309 has it: a missing file allows all, and an unreachable one nothing."""

import asyncio
import math
import time

from protego import Protego
from yarl import URL

from stages.errors import Rejected
from stages.fetch.client import Client, Redirect, Retryable
from stages.fetch.settings import FetchSettings

LARGEST_FILE = 512 << 10
MOST_REDIRECTS = 5
KEPT_SECONDS, FAILURE_KEPT_SECONDS = 24 * 3600, 60
KEPT_SITES = 20_000
FIRST_BACKOFF_SECONDS = 0.5

Rules = Protego | Rejected | None


def backoff(tries: int) -> float:
    return FIRST_BACKOFF_SECONDS * 2 ** (tries - 1)


class Robots:
    def __init__(self, client: Client, settings: FetchSettings) -> None:
        self._client, self._settings = client, settings
        self._sites: dict[tuple[object, ...], asyncio.Task[tuple[Rules, float]]] = {}

    async def check(self, url: URL) -> None:
        """Raises Rejected unless the URL may be fetched. Requests to a site share one look."""
        site = (url.scheme, url.raw_host, url.port)
        # Taken out and put back, so that the dictionary stays in order of last use.
        look = self._sites.pop(site, None)
        if look is None or (look.done() and look.result()[1] < time.monotonic()):
            look = asyncio.create_task(self._look(url.with_path("/robots.txt")))
        self._sites[site] = look
        if len(self._sites) > KEPT_SITES:
            del self._sites[next(iter(self._sites))]
        rules, _ = await look
        if isinstance(rules, Rejected):
            raise Rejected(rules.reason, rules.detail, rules.passing)
        if rules and not all(rules.can_fetch(str(url), agent) for agent in self._settings.agents):
            raise Rejected("robots_txt", "the site disallows it")

    async def _look(self, url: URL) -> tuple[Rules, float]:
        """The rules, and until when they hold."""
        tries = 0
        while True:
            tries += 1
            try:
                text = (await self._read(url)).decode("utf-8-sig", errors="replace")
                return Protego.parse(text), time.monotonic() + KEPT_SECONDS
            except Rejected as fault:
                wait = (
                    max(fault.pause or 0, backoff(tries))
                    if isinstance(fault, Retryable)
                    else math.inf
                )
                if tries > self._settings.retries or wait > self._settings.timeout:
                    seconds = FAILURE_KEPT_SECONDS if fault.passing else KEPT_SECONDS
                    return _verdict(fault), time.monotonic() + seconds
            await asyncio.sleep(wait)

    async def _read(self, url: URL) -> bytes:
        deadline = time.monotonic() + self._settings.timeout
        for _ in range(MOST_REDIRECTS + 1):
            reply = await self._client.get(url, deadline - time.monotonic(), LARGEST_FILE)
            if not isinstance(reply, Redirect):
                return reply
            url = reply.url
        raise Rejected("too_many_redirects")


def _verdict(fault: Rejected) -> Rejected | None:
    if not fault.passing:
        return None  # There is no file. If the address was refused, the image's will be too.
    return Rejected(fault.reason, f"for robots.txt{': ' * bool(fault.detail)}{fault.detail}", True)
