"""What `forget` has taken down. It holds hashes alone."""

from dataclasses import dataclass
from typing import Self

from cluster.storage import Storage, is_web_address
from stages.hashing import digest_of_text
from stages.output import Record, read_records
from stages.shards.index import Row

FORGOTTEN = "forgotten"
"""The reason that a taken-down row has, and the folder of takedowns."""
MARKED_COLUMNS = (
    "key",
    "source",
    "page",
    "content",
    "sha256",
    "original_sha256",
    "split",
    "reason",
)


class Takedown(Record):
    marks: list[str]
    keys: list[str]
    """Of the rows that it matched. Not blocked, since another source may have the same path."""


def marks_of(row: Row) -> set[str]:
    """A URL is known by its address and its image, and a file by its content. A page is known by
    its document alone, since unrelated documents share blank pages and covers."""
    if row.page:
        return {digest_of_text(row.source) + row.content, _file_hash(row.content)} - {""}
    name = row.key if is_web_address(row.source) else row.key + row.content
    return {name, _file_hash(row.content), row.original_sha256, row.sha256} - {""}


def _file_hash(content: str) -> str:
    return content.partition("+")[0].removeprefix("sha256:") if "sha256:" in content else ""


@dataclass(frozen=True)
class Blocklist:
    marks: frozenset[str]

    @classmethod
    def read(cls, storage: Storage) -> Self:
        takedowns = read_records(storage, Takedown, storage.records(FORGOTTEN)).values()
        return cls(frozenset(mark for takedown in takedowns for mark in takedown.marks))

    def blocks(self, row: Row) -> bool:
        return bool(self.marks) and not self.marks.isdisjoint(marks_of(row))

    def blocks_url(self, url: str) -> bool:
        return bool(self.marks) and digest_of_text(url) in self.marks

    def blocks_file(self, content: str) -> bool:
        return _file_hash(content) in self.marks

    def applied(self, row: Row, detail: str = "") -> Row:
        """Of a blocked row, only hashes and its split are left."""
        if row.reason != FORGOTTEN and not self.blocks(row):
            return row
        detail = row.detail if row.reason == FORGOTTEN else detail
        return Row(
            row.key, "", split=row.split, content=row.content, reason=FORGOTTEN, detail=detail
        )
