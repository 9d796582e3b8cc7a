"""robots.txt, as RFC 9309 has it: a missing file allows all, and an unreachable one nothing."""

import asyncio
import re
import time
from itertools import count
from typing import NamedTuple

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


class _Look(NamedTuple):
    rules: Protego | Rejected | None
    agent: str
    until: float


def backoff(tries: int) -> float:
    return FIRST_BACKOFF_SECONDS * 2 ** min(tries - 1, 5)


class Robots:
    def __init__(self, client: Client, settings: FetchSettings) -> None:
        self._client, self._settings = client, settings
        self._sites: dict[tuple[object, ...], asyncio.Task[_Look]] = {}

    async def check(self, url: URL) -> None:
        """Raises Rejected unless the URL may be fetched. Requests to a site share one look."""
        site = (url.scheme, url.raw_host, url.port)
        # Taken out and put back, so that the dictionary stays in order of last use.
        look = self._sites.pop(site, None)
        if look is None or (look.done() and look.result().until <= time.monotonic()):
            failed_before = look is not None and isinstance(look.result().rules, Rejected)
            look = asyncio.create_task(self._look(url.with_path("/robots.txt"), failed_before))
        self._sites[site] = look
        if len(self._sites) > KEPT_SITES:
            del self._sites[next(iter(self._sites))]
        rules, agent, _ = await look
        if isinstance(rules, Rejected):
            raise Rejected(rules.reason, rules.detail, rules.passing)
        if rules and not rules.can_fetch(str(url), agent):
            raise Rejected("robots_txt", "the site disallows it")

    async def _look(self, url: URL, failed_before: bool) -> _Look:
        for tries in count(1):
            try:
                text = (await self._read(url)).decode("utf-8-sig", errors="replace")
                return _Look(
                    Protego.parse(text), self._agent(text), time.monotonic() + KEPT_SECONDS
                )
            except Rejected as error:
                fault = error
            if not isinstance(fault, Retryable) or tries > self._settings.retries:
                break
            if (wait := max(fault.pause or 0, backoff(tries))) > self._settings.timeout:
                break
            await asyncio.sleep(wait)
        # One failure is not held against the URLs still to come, but a second is.
        seconds = FAILURE_KEPT_SECONDS * failed_before if fault.passing else KEPT_SECONDS
        return _Look(_verdict(fault), "", time.monotonic() + seconds)

    def _agent(self, text: str) -> str:
        """The first of our names that the site addresses. Rules for img2dataset mean us too."""
        addressed = set(re.findall(r"user-agent\s*:\s*([\w.-]+)", text.lower()))
        names = [*self._settings.agents, "img2dataset"]
        return next((name for name in names if name.lower() in addressed), "shardmill")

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
