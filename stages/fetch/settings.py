from pydantic import Field

from stages.settings import Settings, Words

OPT_OUTS = ("noai", "noimageai", "noindex", "noimageindex", "noml")
PACE = frozenset({"per_host", "connections"})


class FetchSettings(Settings):
    """How URLs are fetched. Changing more than the pace tries the failed ones again."""

    timeout: float = Field(10, gt=0, le=3600)
    """Seconds for one whole download, redirects included. Waiting for a turn does not count."""
    max_bytes: int = Field(50_000_000, ge=1, le=1 << 30)
    """A larger download is cut short and rejected."""
    max_redirects: int = Field(5, ge=0, le=30)
    """Each is checked like the URL itself."""
    retries: int = Field(2, ge=0, le=100)
    """Further tries after a dropped connection or a status of 408, 429, 500, 502, 503 or 504."""
    per_host: int = Field(8, ge=1)
    """The most requests to one host at a time, over all workers. Raise it for your own CDN."""
    connections: int = Field(512, ge=1, le=10_000)
    """The most downloads that one worker has under way."""
    allow_hosts: Words = ()
    """Names, addresses or ranges such as `10.0.0.0/8` to fetch from, though not public."""
    robots_txt: bool = True
    """Obey each site's robots.txt."""
    opt_outs: Words = OPT_OUTS
    """The X-Robots-Tag directives that reject an image. `[]` ignores the header."""
    user_agent_token: str | None = Field(None, pattern=r"^[ -~]+$")
    """Your own name in the User-Agent header. Rules addressed to it are obeyed too."""
    verify_tls: bool = True
    """To trust a private authority instead, set `SSL_CERT_FILE`."""

    @property
    def agents(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.user_agent_token, "shardmill"])))
