"""Downloads many URLs at once."""

import asyncio
import socket
from collections.abc import Iterator, Sequence

import aiohttp

from stages.batching import batched
from stages.errors import Rejected
from stages.fetch.addresses import AddressPolicy
from stages.fetch.settings import FetchSettings


def fetch_all(
    urls: Sequence[str], settings: FetchSettings
) -> Iterator[tuple[int, bytes | Rejected]]:
    async def fetch_batch(batch: list[str]) -> list[bytes | Rejected]:
        timeout = aiohttp.ClientTimeout(settings.timeout)
        async with aiohttp.ClientSession(
            connector=_Connector(settings), timeout=timeout
        ) as session:
            return await asyncio.gather(*(_fetch(session, url, settings) for url in batch))

    return enumerate(
        body for batch in batched(urls, 32) for body in asyncio.run(fetch_batch(batch))
    )


class _Connector(aiohttp.TCPConnector):
    def __init__(self, settings: FetchSettings) -> None:
        super().__init__()
        self.policy = AddressPolicy(settings.allow_hosts)

    async def _resolve_host(self, host, port, traces=None):  # type: ignore[no-untyped-def]
        found = await super()._resolve_host(host, port, traces)
        if not all(self.policy.permits(host, each["host"]) for each in found):
            raise Rejected("address_refused", "list it under allow_hosts if it is yours")
        return found


async def _fetch(
    session: aiohttp.ClientSession, url: str, settings: FetchSettings
) -> bytes | Rejected:
    try:
        async with session.get(url) as response:
            if response.status != 200:
                return Rejected(f"http_{response.status}", passing=response.status >= 429)
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > settings.max_bytes:
                    return Rejected("too_many_bytes")
            return bytes(body)
    except Rejected as fault:
        return fault
    except TimeoutError:
        return Rejected("timeout", passing=True)
    except (aiohttp.ClientError, ValueError, socket.gaierror) as error:
        return Rejected("connection_failed", error, passing=True)
