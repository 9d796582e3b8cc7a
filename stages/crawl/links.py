"""What pages and WAT records have in common: which images count, and how URLs are resolved."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote

import ada_url

from stages.crawl.stage import Crawl
from stages.fetch.opt_outs import opt_out
from stages.ingest.captions import normalise

SPACER = re.compile(
    r"/(spacer|blank|pixel|clear|trans(parent)?|1x1|shim|dot_clear|placeholder)\.(gif|png)(\?|$)",
    re.I,
)
VECTOR = re.compile(r"\.svgz?(\?|$)", re.I)
LONGEST_TEXT = 5000
SAVED = "http://saved.invalid/"
"""Stands for the source folder, as the address of a saved page."""


def source_of(url: str) -> str:
    """What a link's sample is called: its URL, or the path of an image saved with its page."""
    return unquote(url.removeprefix(SAVED)) if url.startswith(SAVED) else url


def resolve(base: str, reference: str) -> str | None:
    """As a browser does, without the fragment. None unless it is a web address."""
    try:
        url = ada_url.join_url(base, reference).partition("#")[0]
    except ValueError:
        return None
    return url if url.startswith(("http://", "https://")) else None


@dataclass
class Harvest:
    """The links found in some files, and a count of all that was left out."""

    settings: Crawl
    pages: dict[tuple[str, str], str] = field(default_factory=dict)
    """The first page that shows each URL with each text."""
    counts: Counter[str] = field(default_factory=Counter)

    def admits_page(self, directives: Iterable[str]) -> bool:
        refused = opt_out(directives, self.settings.opt_outs)
        self.counts["dropped/page_opted_out" if refused else "pages"] += 1
        return not refused

    def add(self, url: str | None, text: str, page: str, too_small: bool = False) -> None:
        text = text and normalise(text[:LONGEST_TEXT])
        if not text:
            self.counts["dropped/no_text"] += 1
        elif not url:
            self.counts["dropped/no_url"] += 1
        elif too_small or SPACER.search(url):
            self.counts["dropped/spacer"] += 1
        elif VECTOR.search(url):
            self.counts["dropped/vector"] += 1
        elif (url, text) in self.pages:
            self.counts["dropped/repeat"] += 1
        else:
            self.pages[url, text] = page
