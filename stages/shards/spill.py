"""Tables on local disk, so that the driver's memory does not grow with a dataset."""

import marshal
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, Self


class Spill:
    """Tuples of plain values under text keys. A key may repeat."""

    def __init__(self) -> None:
        # With no name, SQLite keeps a small cache in memory and the rest in a file that it deletes.
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(
            "pragma journal_mode = off; pragma cache_size = -32768;"
            "create table rows (key text, value blob);"
        )
        self._indexed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._database.close()

    def extend(self, pairs: Iterable[tuple[str, tuple[Any, ...]]]) -> None:
        encoded = ((key, marshal.dumps(tuple(value))) for key, value in pairs)
        self._database.execute("begin")
        self._database.executemany("insert into rows values (?, ?)", encoded)
        self._database.execute("commit")

    def get(self, key: str) -> list[tuple[Any, ...]]:
        """The values under a key, oldest first."""
        if not self._indexed:  # Not sooner: sorting once beats inserting keys in random order.
            self._database.execute("create index by_key on rows (key)")
            self._indexed = True
        found = self._database.execute("select value from rows where key = ? order by rowid", [key])
        return [marshal.loads(value) for (value,) in found]

    def groups(self) -> Iterator[tuple[str, list[tuple[Any, ...]]]]:
        """Each key in order, with its values oldest first."""
        ordered = self._database.execute("select key, value from rows order by key, rowid")
        for key, rows in groupby(ordered, itemgetter(0)):
            yield key, [marshal.loads(value) for _, value in rows]
