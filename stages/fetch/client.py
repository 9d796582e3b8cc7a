"""One HTTP request: guarded, capped, and with every way of failing given a reason."""

import asyncio
import re
import socket
import ssl
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from typing import NamedTuple

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from stages.errors import Rejected
from stages.fetch.addresses import AddressPolicy
from stages.fetch.opt_outs import opt_out
from stages.fetch.settings import FetchSettings

REDIRECTS = {301, 302, 303, 307, 308}
WORTH_RETRYING = {408, 429, 500, 502, 503, 504}
LONGEST_URL = 8192
SHORTEST_PAUSE_SECONDS = 0.1
DNS_CACHE_SECONDS = 300
ALREADY_ENCODED = re.compile(r"[\w\-.~:/?#\[\]@!$&'()*+,;=%]+", re.ASCII)


class Retryable(Rejected):
    """A fault that may be gone in a moment. `pause` is how long the server asked to be left."""

    def __init__(self, reason: str, detail: object = "", pause: float | None = None) -> None:
        super().__init__(reason, detail, passing=True)
        self.pause = pause


class Redirect(NamedTuple):
    url: URL


def parse_url(text: str, base: URL | None = None) -> URL:
    try:
        # Encoding a signed URL afresh would break its signature.
        url = URL(text, encoded=bool(ALREADY_ENCODED.fullmatch(text)) and "/." not in text)
        url = base.join(url) if base else url
        if (
            url.scheme in ("http", "https")
            and url.raw_host
            and url.port
            and len(text) <= LONGEST_URL
        ):
            return url
    except (ValueError, IndexError):
        pass
    raise Rejected("bad_url", text if base else "it is no http or https address")


class Client:
    """Create and use it on one event loop."""

    def __init__(self, settings: FetchSettings) -> None:
        self._settings = settings
        self._policy = AddressPolicy(settings.allow_hosts)
        connector = aiohttp.TCPConnector(
            limit=0,
            resolver=_Resolver(self._policy, settings.connections),
            ttl_dns_cache=DNS_CACHE_SECONDS,
            ssl=settings.verify_tls and ssl.create_default_context(),
        )
        names = "; ".join([f"shardmill/{version('shardmill')}", *settings.agents[:-1]])
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={
                "User-Agent": f"Mozilla/5.0 (compatible; {names})",
                "Accept-Encoding": "identity",
            },
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=1 << 18,
        )

    async def close(self) -> None:
        await self._session.close()

    async def get(
        self, url: URL, seconds: float, first_bytes: int | None = None, last: bool = False
    ) -> bytes | Redirect:
        """Raises Rejected. `first_bytes` asks for the start of a robots.txt, not an image.

        The `last` request to a host closes its connection: most hosts never come up again.
        """
        headers = {"Connection": "close"} if last else None
        self._check_literal_address(url.raw_host or "")
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.get(url, headers=headers, allow_redirects=False) as reply,
            ):
                if reply.status in REDIRECTS and "Location" in reply.headers:
                    return Redirect(parse_url(reply.headers["Location"], url))
                _check_status(reply)
                if first_bytes:
                    return (await _read(reply, first_bytes))[:first_bytes]
                return await self._image(reply)
        except TimeoutError:
            raise Rejected("timeout", f"over {self._settings.timeout:g} s", passing=True) from None
        except aiohttp.ClientSSLError as error:
            raise Rejected("tls_failed", error.__cause__ or error, passing=True) from None
        except aiohttp.ClientConnectorDNSError as error:
            raise Rejected("dns_failed", error.os_error, passing=True) from None
        except aiohttp.ClientPayloadError:
            raise Retryable("incomplete_reply", "the body ended early or is malformed") from None
        except aiohttp.ClientResponseError as error:
            raise Rejected("bad_reply", error.message.partition("\n")[0], passing=True) from None
        except (aiohttp.InvalidURL, ValueError):
            raise Rejected("bad_url") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Retryable("connection_failed", error) from None

    async def _image(self, reply: aiohttp.ClientResponse) -> bytes:
        settings = self._settings
        tags: Sequence[str] = reply.headers.getall("X-Robots-Tag", ())
        if tags and (directive := opt_out(tags, settings.opt_outs, settings.agents)):
            raise Rejected("opted_out", f"X-Robots-Tag: {directive}")
        declared_too_long = (reply.content_length or 0) > settings.max_bytes
        if (
            declared_too_long
            or len(body := await _read(reply, settings.max_bytes)) > settings.max_bytes
        ):
            raise Rejected("too_many_bytes", f"over {settings.max_bytes:,}")
        return body

    def _check_literal_address(self, host: str) -> None:
        """These never reach the resolver."""
        if ":" in host or host.replace(".", "").isdigit():
            try:
                permitted = self._policy.permits(host, host)
            except ValueError:
                raise Rejected("bad_url", f"{host} is not a whole address") from None
            if not permitted:
                raise _refusal(host)


class _Resolver(AbstractResolver):
    """Drops forbidden addresses from the very answer that the connection then uses."""

    def __init__(self, policy: AddressPolicy, connections: int) -> None:
        self._policy = policy
        # Started as needed. Dead names outlast their deadline, and must not hold up live ones.
        self._threads = ThreadPoolExecutor(4 * connections)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        question = (host, port, family, socket.SOCK_STREAM)
        answer = await asyncio.wrap_future(self._threads.submit(socket.getaddrinfo, *question))
        found = [(kind, proto, str(address[0])) for kind, _, proto, _, address in answer]
        if permitted := [entry for entry in found if self._policy.permits(host, entry[2])]:
            flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
            return [
                ResolveResult(
                    hostname=host, host=ip, port=port, family=kind, proto=proto, flags=flags
                )
                for kind, proto, ip in permitted
            ]
        raise _refusal(found[0][2])

    async def close(self) -> None:
        self._threads.shutdown(wait=False)


def _refusal(address: str) -> Rejected:
    return Rejected("address_refused", f"{address} is not public; if it is yours, set allow_hosts")


def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status in WORTH_RETRYING:
        raise Retryable(f"http_{reply.status}", pause=_pause(reply))
    if reply.status not in (200, 203):
        raise Rejected(f"http_{reply.status}", passing=reply.status >= 500)


def _pause(reply: aiohttp.ClientResponse) -> float | None:
    value = reply.headers.get("Retry-After", "").strip()
    try:
        seconds = (
            int(value[:12])
            if value.isdecimal()
            else parsedate_to_datetime(value).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 1 if reply.status == 429 else None
    return max(SHORTEST_PAUSE_SECONDS, seconds)


async def _read(reply: aiohttp.ClientResponse, limit: int) -> bytes:
    """Stops soon after the limit."""
    chunks, size = [], 0
    while size <= limit and (chunk := await reply.content.readany()):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)
