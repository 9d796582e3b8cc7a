"""X-Robots-Tag headers and robots meta tags."""

import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from dateutil import parser as dates

# A site that turned img2dataset away meant this too.
ALWAYS_ADDRESSED = {"*", "robots", "shardmill", "img2dataset"}
DIRECTIVE = re.compile(
    r"unavailable_after\s*:\s*(?P<date>(?:[a-z]+,)?[^,]*)"
    r"|max-[\w-]+\s*:\s*[\w-]+"
    r"|(?P<agent>[\w*./-]+)\s*:"
    r"|(?P<rule>[\w-]+)"
)


def opt_out(
    values: Iterable[str], refused: Collection[str], agents: Collection[str] = ()
) -> str | None:
    """The first directive that forbids us the content. `agent:` governs the rest of its value."""
    refused = {rule.lower() for rule in refused}
    for value in values:
        addressed = True
        for match in DIRECTIVE.finditer(value.lower()):
            if agent := match["agent"]:
                addressed = agent in ALWAYS_ADDRESSED or agent in map(str.lower, agents)
            elif addressed and match["rule"] in refused:
                return match["rule"]
            elif addressed and "noindex" in refused and _means_noindex(match):
                return match[0]
    return None


def _means_noindex(directive: re.Match[str]) -> bool:
    if not directive["date"]:
        return directive["rule"] == "none"
    try:
        return dates.parse(directive["date"], ignoretz=True).replace(tzinfo=UTC) < datetime.now(UTC)
    except (ValueError, ArithmeticError):
        return False
