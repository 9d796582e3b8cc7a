"""The work of one actor: count documents' pages, or read a batch of pages and write a shard."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cluster.listing import File
from cluster.sandbox import Sandbox
from stages.errors import Rejected
from stages.hashing import digest
from stages.ocr.asking import ask, page_sandbox
from stages.ocr.settings import PageLimits, ReadingSettings
from stages.shards.index import Row
from stages.shards.pool import Pool, Receipt

if TYPE_CHECKING:
    from stages.ocr.reader import ReadPage


class Input(NamedTuple):
    row: Row
    url: str
    annotation: File | None


@dataclass(frozen=True)
class PageWorker:
    pool: Pool
    reading: ReadingSettings
    limits: PageLimits

    @property
    def policy(self) -> str:
        return digest(self.limits.chosen())[:8]

    def count(self, documents: Sequence[Input]) -> list[tuple[Input, int]]:
        """One that cannot be opened has no page, and its row says why."""
        with closing(page_sandbox(self.reading, self.limits)) as sandbox:
            counts = [(item, ask(sandbox, item.url, None, None)) for item in documents]
        return [
            (item, count) if isinstance(count, int) else (self._rejected(item, count), 0)
            for item, count in counts
        ]

    def writer(self) -> "partial[Receipt]":
        """Holds one engine, for all the shards that it is given."""
        return partial(self._write, page_sandbox(self.reading, self.limits))

    def _write(self, sandbox: Sandbox, shard: tuple[str, Sequence[Input]]) -> Receipt:
        name, inputs = shard
        return self.pool.write_shard(name, (self._sample(sandbox, item) for item in inputs))

    def _sample(self, sandbox: Sandbox, item: Input) -> tuple[Row, bytes | None]:
        page: ReadPage | Rejected = ask(sandbox, item.url, item.row.page, item.annotation)
        if isinstance(page, Rejected):
            return self._rejected(item, page).row, None
        row = item.row._replace(
            text=page.text,
            layout=page.layout,
            sha256=hashlib.sha256(page.image).hexdigest(),
            width=page.size[0],
            height=page.size[1],
            original_width=page.original[0],
            original_height=page.original[1],
            format="jpg",
        )
        return row, page.image

    def _rejected(self, item: Input, fault: Rejected) -> Input:
        row = item.row._replace(reason=fault.reason, detail=fault.detail, passing=fault.passing)
        return item._replace(row=row._replace(policy=self.policy * fault.passing))
