"""All the images that were processed with the same pixel settings, whichever step asked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cluster.storage import Span, Storage, Stored, read_all, unique_name
from stages.hashing import digest
from stages.output import Record, commit, parse
from stages.shards.index import Row, from_parquet, to_parquet, to_rows, to_table
from stages.shards.spill import Spill
from stages.shards.tar import TarWriter


class Receipt(Record):
    """One finished shard."""

    tar: Stored
    index: Stored
    inputs: int
    passing: int
    """How many inputs failed in a way that may pass."""


class Settlement(Record):
    """Shards whose passing failures a finished dataset has accepted, by their tar's path."""

    tars: list[str]


@dataclass(frozen=True)
class Pool:
    storage: Storage
    folder: str

    def write_shard(self, name: str, samples: Iterable[tuple[Row, bytes | None]]) -> Receipt:
        """Writes the kept samples and the index of all, then the receipt that makes them count."""
        stem = f"{self.folder}/{name}-{unique_name()}"
        rows = []
        with self.storage.writing(f"{stem}.tar") as draft:
            tar = TarWriter(draft.file)
            for row, image in samples:
                if image is not None:
                    offset = tar.add_sample(row, image)
                    row = row._replace(tar=f"{stem}.tar", offset=offset, size=len(image))
                rows.append(row)
            tar.close()
        index = self.storage.write(f"{stem}.parquet", to_parquet(to_table(rows)))
        passing = sum(row.passing for row in rows)
        mine = Receipt(tar=draft.stored, index=index, inputs=len(rows), passing=passing)
        winner = commit(self.storage, f"{self.folder}/{name}.json", mine)
        if winner != mine:
            self.storage.remove(mine.tar.path)
            self.storage.remove(mine.index.path)
        return winner


class Known:
    """Looks up what a pool holds, by key and content."""

    def __init__(self, pool: Pool, spill: Spill, policy: str, retry_passing: bool) -> None:
        self.pool, self._spill, self._policy = pool, spill, policy
        self.tars: dict[str, Stored] = {}
        self._unsettled: list[str] = []
        storage = pool.storage
        receipts = [parse(Receipt, data) for data in self._read(storage.records(pool.folder))]
        self._generation = len(receipts)
        settlements = self._read([] if retry_passing else storage.records(f"{pool.folder}/settled"))
        settled = {tar for data in settlements for tar in parse(Settlement, data).tars}
        damaged = set(storage.damaged([file for r in receipts for file in (r.tar, r.index)]))
        for receipt in receipts:
            if damaged.isdisjoint((receipt.tar, receipt.index)):
                self._load(receipt, with_passing=receipt.tar.path in settled)

    def complete(self, row: Row) -> Row | None:
        """The row with its image's outcome filled in, or None if that is still to be found out."""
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
        """Until this is called, the next run tries the passing failures again."""
        if self._unsettled:
            path = f"{self.pool.folder}/settled/{unique_name()}.json"
            commit(self.pool.storage, path, Settlement(tars=self._unsettled))

    def _load(self, receipt: Receipt, with_passing: bool) -> None:
        self.tars[receipt.tar.path] = receipt.tar
        rows = to_rows(from_parquet(self.pool.storage.read(receipt.index.path)))
        current = (row for row in rows if row.policy in ("", self._policy))
        usable = (row for row in current if with_passing or not row.passing)
        self._spill.extend((row.key + row.content, row.outcome) for row in usable)

    def _read(self, paths: Sequence[str]) -> Iterable[bytes]:
        return read_all([Span(self.pool.storage.url(path)) for path in paths])
