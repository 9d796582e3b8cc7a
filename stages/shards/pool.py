"""All the images that were processed with the same pixel settings, whichever step asked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

from cluster.storage import Storage, Stored, unique_name
from stages.hashing import digest
from stages.output import Record, commit, read_records
from stages.shards.blocklist import FORGOTTEN, Blocklist
from stages.shards.dataset import stored_images
from stages.shards.index import Row, from_parquet, to_parquet, to_rows, to_table
from stages.shards.spill import Spill
from stages.shards.tar import BLOCK, TarWriter
from stages.stage import Redo

COPIES = "shards"
"""The pool of tars that are copied from other tars."""


class Receipt(Record):
    """One finished shard."""

    tar: Stored
    index: Stored
    inputs: int
    passing: int
    """How many inputs failed in a way that may pass."""

    @property
    def files(self) -> list[Stored]:
        return [self.tar, self.index]

    @property
    def has_images(self) -> bool:
        return self.tar.size > 2 * BLOCK

    def rows(self, storage: Storage) -> list[Row]:
        return to_rows(from_parquet(storage.read(self.index.path)))


class Settlement(Record):
    """Shards whose passing failures a finished dataset has accepted, by their tar's path."""

    tars: list[str]


@dataclass(frozen=True)
class Pool:
    storage: Storage
    folder: str
    blocklist: Blocklist

    @classmethod
    def open(cls, storage: Storage, folder: str) -> Self:
        return cls(storage, folder, Blocklist.read(storage))

    def write_shard(self, name: str, samples: Iterable[tuple[Row, bytes | None]]) -> Receipt:
        """Writes the kept samples and the index of all, then the receipt that makes them count."""
        stem = f"{self.folder}/{name}-{unique_name()}"
        rows = []
        with self.storage.writing(f"{stem}.tar") as draft:
            tar = TarWriter(draft.file)
            for given, image in samples:
                row = self.blocklist.applied(given)
                if image is not None and row.reason != FORGOTTEN:
                    offset = tar.add_sample(row, image)
                    row = row._replace(tar=f"{stem}.tar", offset=offset, size=len(image))
                rows.append(row)
            tar.close()
        index = self.storage.write(f"{stem}.parquet", to_parquet(to_table(rows)))
        passing = sum(row.passing for row in rows)
        mine = Receipt(tar=draft.stored, index=index, inputs=len(rows), passing=passing)
        winner = commit(self.storage, self.receipt_path(name), mine)
        if winner != mine:
            self.storage.remove_all(file.path for file in mine.files)
        return winner

    def receipt_path(self, name: str) -> str:
        return f"{self.folder}/{name}.json"

    def discard(self, path: str, receipt: Receipt) -> None:
        self.storage.remove_all([path, *(file.path for file in receipt.files)])

    def salvage(self, tar: Stored, rows: Sequence[Row]) -> None:
        """Copies the rows' images that are still whole, and lasting failures, to a new shard."""
        stored = [row for row in rows if row.tar] if self.storage.exists(tar.path) else []
        images = zip(stored, stored_images(self.storage, stored), strict=True)
        failures = ((row, None) for row in rows if not row.tar and not row.passing)
        self.write_shard(unique_name(), chain((pair for pair in images if pair[1]), failures))


class Known:
    """Looks up what a pool holds, by key and content."""

    def __init__(self, pool: Pool, spill: Spill, policy: str, redo: Redo) -> None:
        self.pool, self._spill, self._policy = pool, spill, policy
        self.tars: dict[str, Stored] = {}
        self._unsettled: list[str] = []
        storage = pool.storage
        receipts = read_records(storage, Receipt, storage.records(pool.folder))
        self._generation = digest(list(receipts))
        self._redone = {path: r for path, r in receipts.items() if r.tar.path in redo.tars}
        paths = [] if redo.failures else storage.records(f"{pool.folder}/settled")
        settlements = read_records(storage, Settlement, paths).values()
        settled = {tar for settlement in settlements for tar in settlement.tars}
        damaged = set(storage.damaged([file for r in receipts.values() for file in r.files]))
        for path, receipt in receipts.items():
            if damaged.isdisjoint(receipt.files) and path not in self._redone:
                self._load(receipt, with_passing=receipt.tar.path in settled)

    def complete(self, row: Row) -> Row | None:
        """The row with its image's outcome filled in, or None if that is still to be found out."""
        if self.pool.blocklist.blocks(row):
            return self.pool.blocklist.applied(row)
        if not self.tars:
            return None
        found = [row.with_outcome(outcome) for outcome in self._spill.get(row.key + row.content)]
        return min(found, key=lambda row: (bool(row.reason), row.passing), default=None)

    def name_for(self, rows: Sequence[Row]) -> str:
        """Equal for two runs that start the same shard at once, and new for a later attempt."""
        return digest([self._generation, [row.key + row.content for row in rows]])[:16]

    def add(self, receipt: Receipt) -> None:
        self._load(receipt, with_passing=True)
        if receipt.passing:
            self._unsettled.append(receipt.tar.path)

    def settle(self) -> None:
        """Until this is called, passing failures are tried again, and redone shards stay."""
        if self._unsettled:
            path = f"{self.pool.folder}/settled/{unique_name()}.json"
            commit(self.pool.storage, path, Settlement(tars=self._unsettled))
        for path, receipt in self._redone.items():
            self.pool.discard(path, receipt)

    def _load(self, receipt: Receipt, with_passing: bool) -> None:
        self.tars[receipt.tar.path] = receipt.tar
        current = (r for r in receipt.rows(self.pool.storage) if r.policy in ("", self._policy))
        usable = (row for row in current if with_passing or not row.passing)
        self._spill.extend((row.key + row.content, row.outcome) for row in usable)
