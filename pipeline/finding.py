"""Finds a sample's rows, and those of its copies, in every index of a root."""

import json
import os
import re
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cluster.storage import Storage, is_web_address
from pipeline.catalog import identity_of
from pipeline.spec import Pipeline
from pipeline.upkeep.contents import Contents
from stages.hashing import digest_of_text
from stages.shards.blocklist import MARKED_COLUMNS, marks_of
from stages.shards.index import Row, completed, from_parquet, to_rows

READ = (*MARKED_COLUMNS, "detail", "copy_of")
SEARCHED = ("key", "source", "sha256", "original_sha256", "copy_of")


class Found(NamedTuple):
    record: str
    """The path of the manifest or receipt whose index has it."""
    row: Row


class Finder:
    def __init__(self, pipeline: Pipeline, contents: Contents) -> None:
        self._pipeline, self._contents = pipeline, contents
        datasets = {path: output for path, output in contents.outputs.items() if output.subsets}
        indexes = [(path, file) for path, output in datasets.items() for file in output.files]
        indexes += [(path, receipt.index) for path, receipt in contents.receipts.items()]
        self._indexes = [
            (p, file.path) for p, file in indexes if contents.sizes.get(file.path) == file.size
        ]

    def named_by(self, query: str) -> list[Found]:
        """By URL, key, checksum or `source`, or by the path of a file, even one that is gone."""
        content = self.content_of(query)
        places = self._names_of(query)
        keys = {key: name for name in [query, *places] for key in _keys_of(name)}
        hashes = {query.lower(), content} - {None}

        def is_named(record: str, row: Row) -> bool:
            name = row.source or keys.get(row.key)
            in_its_step = name in places and identity_of(record) in places[name]
            return (
                name == query
                or in_its_step
                or not hashes.isdisjoint({row.key, row.sha256, *marks_of(row)})
            )

        url = query if is_web_address(query) else ""
        return self._search({query, *places, *keys, *hashes}, is_named, url)

    def with_copies(self, named: list[Found]) -> list[Found]:
        """Adds the same bytes from other sources, a document's other pages, and the near-copies
        that `curate` has found."""
        found, marks = named, set[str]()
        while new := {sign for own in found for sign in _signs_of(own.row)} - marks:
            marks |= new
            values = marks | {own.row.key for own in found} | {own.row.source for own in found}
            found = [*named, *self._search(values, partial(_has_any, marks))]
        return list({(own.record, own.row.key): own for own in found}.values())

    def content_of(self, query: str) -> str | None:
        """The checksum of the file that it names, if it names one."""
        files = filter(os.path.isfile, self._paths_of(query))
        return next((Storage("/").sha256(path) for path in files), None)

    def _paths_of(self, query: str) -> list[str]:
        if "://" in query:
            return [query]
        return [os.path.abspath(os.path.join(base, query)) for base in (".", self._pipeline.folder)]

    def _names_of(self, query: str) -> dict[str, set[str]]:
        """What steps would call the file, each name with the identities of those steps."""
        steps = (step for run in self._contents.catalog.runs for step in run.steps.values())
        bases = {(b, step.identity) for step in steps for own in step.sources for b in _bases(own)}
        names: dict[str, set[str]] = {}
        for path, (base, identity) in product(self._paths_of(query), bases):
            if path.startswith(f"{base}/"):
                names.setdefault(path.removeprefix(f"{base}/"), set()).add(identity)
        return names

    def _search(
        self, values: Set[str | None], wanted: Callable[[str, Row], bool], cell: str = ""
    ) -> list[Found]:
        """`values` narrow the rows down. A row with `cell` in a kept column is wanted anyway."""
        known = pa.array(sorted(filter(None, values)), pa.string())

        def search(index: tuple[str, str]) -> list[Found]:
            data = self._contents.storage.read(index[1])
            table = completed(from_parquet(data, [*READ, "columns"] if cell else READ))
            columns = [
                *table.select(SEARCHED).columns,
                pc.utf8_slice_codeunits(table["content"], 7, 71),
            ]
            quoted = json.dumps(cell, ensure_ascii=False)
            masks = [
                pc.match_substring(table["columns"], quoted),
                *(pc.is_in(c, known) for c in columns),
            ]
            rows = to_rows(table.filter(reduce(pc.or_, masks)))
            return [Found(index[0], r) for r in rows if quoted in r.columns or wanted(index[0], r)]

        with ThreadPoolExecutor() as threads:
            return [own for found in threads.map(search, self._indexes) for own in found]


def _bases(source: str) -> list[str]:
    """The folders that the paths of a source's samples may start from."""
    literal, beside = re.sub(r"/[^/]*[*?{].*", "", source), os.path.dirname(source)
    is_a_table = literal == source and "." in os.path.basename(source)
    return [literal, beside, f"{beside}/images"] if is_a_table else [literal]


def _keys_of(source: str) -> list[str]:
    """By which its row is still known once it is forgotten."""
    return [digest_of_text(source), digest_of_text(f"{source}#page=1")]


def _signs_of(row: Row) -> set[str]:
    return marks_of(row) if row.page or not row.copy_of else marks_of(row) | {row.copy_of}


def _has_any(marks: Set[str], record: str, row: Row) -> bool:
    return not marks.isdisjoint(_signs_of(row))
