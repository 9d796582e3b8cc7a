"""The work of one task: read a batch of inputs, convert them, and write them as a shard."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from cluster.storage import REMOTE_READERS, Span, is_local, read
from stages.batching import batched
from stages.errors import Rejected
from stages.fetch.settings import FetchSettings
from stages.images.convert import convert
from stages.images.settings import PixelSettings
from stages.shards.index import Row
from stages.shards.pool import Pool, Receipt
from stages.sources.files import is_web_address


class Input(NamedTuple):
    row: Row
    url: str
    offset: int
    size: int | None


@dataclass(frozen=True)
class ShardWriter:
    pool: Pool
    pixels: PixelSettings
    fetching: FetchSettings
    policy: str

    def __call__(self, shard: tuple[str, Sequence[Input]]) -> Receipt:
        name, inputs = shard
        return self.pool.write_shard(name, (self._sample(*pair) for pair in self._load(inputs)))

    def _load(self, inputs: Sequence[Input]) -> Iterator[tuple[Row, bytes | Rejected]]:
        """Each input's bytes, in any order."""
        yield from ((item.row, _read(item)) for item in inputs if is_local(item.url))
        stored = [
            item for item in inputs if not is_local(item.url) and not is_web_address(item.url)
        ]
        with ThreadPoolExecutor(REMOTE_READERS) as threads:
            for batch in batched(stored, 4 * REMOTE_READERS):
                yield from zip([item.row for item in batch], threads.map(_read, batch), strict=True)
        if linked := [item for item in inputs if is_web_address(item.url)]:
            from stages.fetch.fetcher import fetch_all

            for index, result in fetch_all([item.url for item in linked], self.fetching):
                row = linked[index].row
                yield row if isinstance(result, bytes) else row._replace(policy=self.policy), result

    def _sample(self, row: Row, data: bytes | Rejected) -> tuple[Row, bytes | None]:
        try:
            if isinstance(data, Rejected):
                raise data
            original_sha256 = hashlib.sha256(data).hexdigest()
            if row.content.startswith("sha256:") and row.content != f"sha256:{original_sha256}":
                raise Rejected("changed_while_reading", passing=True)
            image, size, original = convert(data, self.pixels)
        except Rejected as fault:
            return row._replace(
                reason=fault.reason, detail=fault.detail, passing=fault.passing
            ), None
        row = row._replace(
            sha256=hashlib.sha256(image).hexdigest(),
            original_sha256=original_sha256,
            width=size.width,
            height=size.height,
            original_width=original.width,
            original_height=original.height,
            format="jpg",
        )
        return row, image


def _read(item: Input) -> bytes | Rejected:
    try:
        return read(Span(item.url, item.offset, item.size))
    except (FileNotFoundError, PermissionError) as error:
        return Rejected("unreadable_file", error.strerror or error, passing=True)
