"""A crawl's result: parquet files with a row for each image URL and text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from cluster.storage import Storage
from stages.output import Output
from stages.shards.index import from_parquet, to_parquet
from stages.sources.entry import Entry, as_columns


class Link(NamedTuple):
    url: str
    """For an image that was saved beside its page: its path in the source."""
    caption: str
    page_url: str
    content: str = ""
    """This and the rest are set if the crawl holds the image itself."""
    tar: str = ""
    offset: int = 0
    size: int = 0


def links_to_parquet(links: Sequence[Link]) -> bytes:
    return to_parquet(pa.table(dict(zip(Link._fields, zip(*links, strict=True), strict=True))))


def entries_of(storage: Storage, crawl: Output) -> Iterator[Entry]:
    for part in crawl.files:
        columns = from_parquet(storage.read(part.path)).to_pydict()
        for link in map(Link._make, zip(*(columns[name] for name in Link._fields), strict=True)):
            held = (storage.url(link.tar), link.offset, link.size, link.content)
            kept = as_columns({"page_url": link.page_url})
            yield Entry(
                link.url, [link.caption], kept, *(held if link.tar else (link.url, 0, None, ""))
            )
