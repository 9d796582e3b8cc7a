from typing import Annotated

from pydantic import BeforeValidator, Field

from stages.settings import Settings, as_list


class FetchSettings(Settings):
    """How URLs are fetched. Changing these tries the failed ones again, and no others."""

    timeout: float = Field(10, gt=0, le=3600)
    """Seconds for one whole download, redirects included."""
    max_bytes: int = Field(50_000_000, ge=1, le=1 << 30)
    """A larger download is cut short and rejected."""
    allow_hosts: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Names, addresses or ranges such as `10.0.0.0/8` to fetch from, though not public."""
