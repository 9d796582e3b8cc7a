"""The work of one task: read a batch of inputs, convert them, and write them as a shard."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING, NamedTuple

from cluster.storage import REMOTE_READERS, Span, is_local, is_web_address, read
from stages.batching import batched
from stages.errors import Rejected
from stages.images.convert import convert
from stages.images.settings import PixelSettings
from stages.images.verify import verify_hash
from stages.shards.index import Row
from stages.shards.pool import Pool, Receipt

if TYPE_CHECKING:
    from stages.fetch.fetcher import Fetcher

Sample = tuple[Row, bytes | None]


class Input(NamedTuple):
    row: Row
    url: str
    offset: int
    size: int | None


@dataclass(frozen=True)
class ShardWriter:
    pool: Pool
    pixels: PixelSettings
    policy: str
    hash_column: str | None
    blur_column: str | None

    def __call__(
        self, shard: tuple[str, Sequence[Input]], fetcher: "Fetcher | None" = None
    ) -> Receipt:
        name, inputs = shard
        return self.pool.write_shard(name, self._samples(inputs, fetcher))

    def _samples(self, inputs: Sequence[Input], fetcher: "Fetcher | None") -> Iterator[Sample]:
        """In any order."""
        yield from (self._sample(item.row, _read(item)) for item in inputs if is_local(item.url))
        stored = [
            item for item in inputs if not is_local(item.url) and not is_web_address(item.url)
        ]
        with ThreadPoolExecutor(REMOTE_READERS) as threads:
            for batch in batched(stored, 4 * REMOTE_READERS):
                yield from map(
                    self._sample, [item.row for item in batch], threads.map(_read, batch)
                )
        linked = [item for item in inputs if is_web_address(item.url)]

        def fetched(index: int, data: bytes | Rejected) -> Sample:
            row = linked[index].row
            return self._sample(
                row if isinstance(data, bytes) else row._replace(policy=self.policy), data
            )

        if fetcher:
            yield from starmap(fetched, fetcher.fetch([item.url for item in linked]))

    def _sample(self, row: Row, data: bytes | Rejected) -> Sample:
        try:
            if isinstance(data, Rejected):
                raise data
            original_sha256 = hashlib.sha256(data).hexdigest()
            if row.content.startswith("sha256:") and original_sha256 not in row.content:
                raise Rejected("changed_while_reading", passing=True)
            cells = json.loads(row.columns) if self.hash_column or self.blur_column else {}
            if self.hash_column:
                verify_hash(data, cells[self.hash_column])
            image, size, original = convert(data, self.pixels, cells.get(self.blur_column))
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
            format=self.pixels.encode_format,
        )
        return row, image


def _read(item: Input) -> bytes | Rejected:
    try:
        return read(Span(item.url, item.offset, item.size))
    except (FileNotFoundError, PermissionError) as error:
        return Rejected("unreadable_file", error.strerror or error, passing=True)
